# HTTPS for any server here: docker compose -f docker/SERVER.yaml -f docker/proxy.yaml up --build
services:
  proxy:
    image: caddy:2.11.2
    restart: unless-stopped
    depends_on: [vllm]
    ports: ["443:443"]
    environment:
      PROXY_HOST: "${PROXY_HOST:?set PROXY_HOST to the name that clients reach this machine by}"
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data

volumes: { certificates: }
