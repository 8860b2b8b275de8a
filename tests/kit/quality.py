"""How far a precision moves a vision model's predictions, when it is fed the same tokens."""

import torch

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.settings import Settings
from eyrie.models.attention import Span
from eyrie.models.backends.select import select_backend
from eyrie.models.decoder import DecoderSlice
from eyrie.models.media.decode import decode_image
from tests.kit.rig import Rig


def complete(prompts, max_tokens):
    """The default model's finished, greedy requests. A prompt is an image file and a question."""
    rig = Rig(None)
    requests = [rig.add(*prompt, max_tokens=max_tokens) for prompt in prompts]
    rig.run()
    return requests


@torch.inference_mode()
def completion_logprobs(requests, **settings):
    """The distribution [tokens, vocabulary] from which each token of the completions would come."""
    plan = PipelinePlan.build(Settings(drafter="none", **settings))
    weights, spec = plan.target.weights(select_backend(plan.device_config)), plan.target.spec
    decoder, vision = (
        DecoderSlice(weights, spec, range(spec.num_layers), 128, 16),
        plan.vision_model(),
    )
    vision.load_encoder(weights)
    logits = []
    for request in requests:
        (image,), token_ids = request.images, torch.tensor(request.token_ids[:-1])
        hidden = decoder.embedding(token_ids)
        hidden[image.positions] = vision.encode(
            vision.preprocess(decode_image(image.data, 0), image.settings)
        )
        hidden, _ = decoder.forward(hidden, [[Span(0, len(hidden), range(128))]], (), {})
        logits.append(decoder.head(hidden[request.num_prompt_tokens - 1 :]))
    return torch.cat(logits).log_softmax(-1)


def divergence(exact, rounded):
    """The mean KL divergence, and the share of positions whose most likely token is the same."""
    kl = torch.nn.functional.kl_div(rounded, exact, log_target=True, reduction="batchmean")
    return float(kl), float((exact.argmax(-1) == rounded.argmax(-1)).float().mean())
