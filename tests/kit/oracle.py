"""What the answers must be: transformers for targets, and Eagle-3 written out with no cache."""

import io
import json
from functools import cache

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from tests.kit.tiny import causal_lm_class

NEAR_TIE = 0.005


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@cache
def oracle_for(name):
    return Oracle(name)


class Oracle:
    """A prompt is the parts of one user message: text, or the bytes of an image."""

    def __init__(self, name, **image_settings):
        self._settings = image_settings
        config = transformers.AutoConfig.from_pretrained(name)
        self._sees = hasattr(config, "vision_config")
        kind = transformers.AutoModelForImageTextToText if self._sees else causal_lm_class(config)
        self.model = kind.from_pretrained(name, dtype=torch.float32)
        self.processor = transformers.AutoProcessor.from_pretrained(name)

    @property
    def decoder(self):
        return next(m for m in self.model.modules() if hasattr(m, "embed_tokens"))

    def inputs(self, *parts):
        if not self._sees:
            messages = [{"role": "user", "content": "\n".join(parts)}]
            return self.processor.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
        settings = dict(self._settings)
        if edge := settings.pop("longest_edge", None):  # Eyrie's own, for one image of Inkling's
            settings["rescale_image_frac"] = min(1, edge / max(images[0].size))
        inputs = self.processor(images or None, text, return_tensors="pt", **settings)
        return inputs.to(torch.float32)

    @torch.no_grad()
    def forward(self, parts, answer=()):
        """Logits [tokens, vocabulary], and the residual stream at each layer boundary."""
        inputs = dict(self.inputs(*parts))
        del inputs["attention_mask"]
        answer = torch.tensor([list(answer)], dtype=torch.int64)
        for name, more in ("input_ids", answer), ("mm_token_type_ids", 0 * answer):
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], more], 1)
        decoder = self.decoder
        hidden_states = []
        hooks = [
            module.register_forward_pre_hook(lambda _, given: hidden_states.append(given[0][0]))
            for module in [*decoder.layers, decoder.norm]
        ]
        logits = self.model(**inputs).logits[0]
        for hook in hooks:
            hook.remove()
        return self.padded(logits), hidden_states

    def padded(self, logits):
        """transformers cuts off the logits of a vocabulary's padding, and Eyrie rules them out."""
        num_padding = self.model.config.get_text_config().vocab_size - logits.shape[-1]
        return torch.nn.functional.pad(logits, (0, num_padding), value=-torch.inf)

    @cache  # noqa: B019 - an oracle lives as long as the tests do
    def greedy(self, parts, max_tokens):
        """The tokens, and at each the gap between the two best logits."""
        output = self.model.generate(
            **self.inputs(*parts),
            max_new_tokens=max_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).topk(2).values
        return output.sequences[0, -len(best) :].tolist(), (best[:, 0] - best[:, 1]).tolist()

    def assert_greedy(self, parts, max_tokens, actual):
        expected, gaps = self.greedy(tuple(parts), max_tokens)
        for at, (ours, theirs) in enumerate(zip(actual, expected, strict=False)):
            if ours != theirs:
                assert gaps[at] < NEAR_TIE, f"token {at}: {actual} is not {expected}"
                return
        assert actual == expected


class PlainEagle3:
    """Recomputes the whole sequence for every draft, and shares no code with the product."""

    def __init__(self, folder, oracle, mrope_positions=None):
        """`locate(count)` gives rotary positions [count, frequencies], if they are not indices."""
        self._locate = mrope_positions or (lambda count: torch.arange(count)[:, None])
        self.config = json.loads((folder / "config.json").read_text())
        self.layer = self.config["transformer_layer_config"]
        stored = load_file(folder / "model.safetensors")
        self.tensors = {
            name: t.float() if t.is_floating_point() else t for name, t in stored.items()
        }
        count = self.config["draft_vocab_size"]
        self.target_ids = torch.arange(count) + self.tensors.get("d2t", 0)
        model = oracle.model
        self.tensors.setdefault("embed_tokens.weight", model.get_input_embeddings().weight.data)
        self.tensors.setdefault(
            "lm_head.weight", model.get_output_embeddings().weight.data[self.target_ids]
        )

    def draft(self, hidden_states, token_ids, count, embeddings=None):
        """Logits for `count` drafts after `token_ids`. `embeddings` stands in for theirs."""
        table = self.tensors["embed_tokens.weight"]
        aux_hidden_states = [
            hidden_states[at] for at in self.config["eagle_aux_hidden_state_layer_ids"]
        ]
        if self.config.get("fc_norm"):
            aux_hidden_states = [
                self._norm(f"fc_norm.{at}", part) for at, part in enumerate(aux_hidden_states)
            ]
        aux_hidden_states = torch.cat(aux_hidden_states, -1)[: len(token_ids) - 1]
        if self.config.get("norm_before_fc"):
            aux_hidden_states = self._norm("input_norm", aux_hidden_states)
        features = self._linear("fc", aux_hidden_states)
        embeddings = (table[token_ids] if embeddings is None else embeddings)[1 : len(token_ids)]
        steps = []
        for _ in range(count):
            state = self._decode(features, embeddings, last_real=len(token_ids) - 2)[-1:]
            steps.append(self._linear("lm_head", self._norm("norm", state)))
            state = self._norm("norm", state) if self.config.get("norm_output") else state
            features = torch.cat([features, state])
            embeddings = torch.cat([embeddings, table[self.target_ids[steps[-1].argmax(-1)]]])
        return torch.cat(steps)

    def _decode(self, features, embeddings, last_real):
        normed = self._norm("layers.0.hidden_norm", features)
        state = normed if self.config.get("norm_before_residual") else features
        for number in range(self.layer["num_hidden_layers"]):
            name = f"layers.{number}"
            fed = self._norm(f"{name}.input_layernorm", state if number else embeddings)
            fed = fed if number else torch.cat([fed, normed], -1)
            state = state + self._attend(f"{name}.self_attn", fed, last_real)
            fed = self._norm(f"{name}.post_attention_layernorm", state)
            gate, up = (self._linear(f"{name}.mlp.{part}_proj", fed) for part in ("gate", "up"))
            state = state + self._linear(f"{name}.mlp.down_proj", gate * gate.sigmoid() * up)
        return state

    def _attend(self, name, fed, last_real):
        size, positions = self.layer["head_dim"], torch.arange(len(fed))
        q, k, v = (self._linear(f"{name}.{x}_proj", fed).view(len(fed), -1, size) for x in "qkv")
        theta = self.layer["rope_parameters"]["rope_theta"]
        angles = self._locate(len(fed))[:, None] / theta ** (torch.arange(0, size, 2) / size)
        q, k = (torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles) for x in (q, k))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q, k.conj()).real / size**0.5
        earliest = positions.clamp(max=last_real) - self.layer.get("sliding_window", len(fed)) + 1
        hidden = (positions > positions[:, None]) | (positions < earliest[:, None])
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return self._linear(f"{name}.o_proj", torch.einsum("hij,jhd->ihd", weights, v).flatten(1))

    def _linear(self, name, hidden):
        return hidden @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def _norm(self, name, hidden):
        size = (hidden.square().mean(-1, keepdim=True) + self.layer["rms_norm_eps"]).sqrt()
        return hidden / size * self.tensors[f"{name}.weight"]
