"""A live server without the plugin's choices and with them: speed, accuracy and a report."""
