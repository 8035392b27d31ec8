"""Features of vLLM's that put other batches through the kernels."""

import math

import torch
from PIL import Image

from tests.helpers.engine.checkpoints import changed, with_media_token, wrap_as_k25
from tests.helpers.engine.engines import backends, engine


def test_speculative_decoding_gives_the_greedy_tokens(tiny):
    from vllm import SamplingParams

    checkpoint = tiny("int4")
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1, "prompt_lookup_min": 1}
    # With nearly every token in the prompt, there is something to draft from.
    options = {"speculative_config": speculation, "max_model_len": 256, "disable_log_stats": False}
    with engine(checkpoint.folder, options, backend="w4a16", kernels="reference") as running:
        sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
        [result] = running.llm.generate({"prompt_token_ids": list(range(240))}, sampling)
        drafts = next(one.value for one in running.llm.get_metrics() if one.name == "vllm:spec_decode_num_drafts")
    tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
    assert drafts > 0
    assert checkpoint.model(torch.tensor([tokens])).logits[0, 239:-1].argmax(-1).tolist() == tokens[240:]


def test_an_image_request(tiny, tmp_path):
    from vllm import SamplingParams

    folder = with_media_token(changed(tiny("int4").folder, tmp_path, wrap_as_k25))
    image = {"type": "image", "image": Image.new("RGB", (56, 56)), "uuid": None}
    request = {"prompt_token_ids": [1, 255, 2], "multi_modal_data": {"vision_chunk": [image]}}
    with engine(folder, {"load_format": "dummy"}, kernels="reference") as running:
        [result] = running.llm.generate(request, SamplingParams(max_tokens=2, logprobs=0))
        assert ("MoE experts", "int4", "adaptive") in backends(running.choices())
        assert not any("packed" in name for name, _ in running.model.vision_tower.named_parameters())
    assert result.prompt_token_ids == [1, 255, 255, 255, 255, 2]
    assert math.isfinite(result.outputs[0].cumulative_logprob)


def test_an_encoder_only_instance_starts(tiny, tmp_path):
    """A rehearsal cannot tell, since it has no image processor."""
    folder = with_media_token(changed(tiny("int4").folder, tmp_path, wrap_as_k25))
    with engine(folder, {"load_format": "dummy", "mm_encoder_only": True}, kernels="reference") as running:
        names = [name for name, _ in running.model.named_parameters()]
    assert {name.partition(".")[0] for name in names} == {"vision_tower", "mm_projector"}
