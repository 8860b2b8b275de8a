"""MTP modules and heads: random ones under their published names, and transformers' arithmetic."""

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import MtpModel

OWN_NAMES = {"enorm": "embed_norm", "hnorm": "hidden_norm", "eh_proj": "input_proj"}
HEAD_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
}
EXPERTS = "mtp.layers.0.mlp.experts"


def published_tensors(model, mtp):
    """A module's block has the names that transformers gives a layer of the target."""
    blocks, tensors = {}, {}
    for number, module in enumerate(mtp.layers):
        blocks |= module.mtp_block.state_dict(prefix=f"model.language_model.layers.{number}.")
        for theirs, name in OWN_NAMES.items():
            tensors[f"model.mtp.layers.{number}.{name}.weight"] = getattr(
                module, theirs
            ).weight.data
    for name, tensor in revert_weight_conversion(model, blocks).items():
        number, rest = name.removeprefix("model.llm.layers.").split(".", 1)
        tensors[f"model.mtp.layers.{number}.transformer_block.{rest}"] = tensor.contiguous()
    if mtp.use_shared_post_norm:
        tensors["model.mtp.chain_norm.weight"] = mtp.shared_post_norm.weight.data
    return tensors


class PlainMtp:
    """Recomputes the whole sequence for every draft. One target always gets the same modules."""

    def __init__(self, model):
        self.model, self.mtp = model, MtpModel(model, model.config.text_config.num_mtp_layers)
        torch.manual_seed(3)
        for name, parameter in self.mtp.named_parameters():
            if name.startswith(("layers.", "shared_post_norm.")):
                parameter.data = 0.15 * torch.randn(parameter.shape) + (parameter.ndim == 1)

    def write(self, folder):
        save_file(published_tensors(self.model, self.mtp), folder / "mtp.safetensors")

    @torch.no_grad()
    def draft(self, oracle, parts, answer, count, sees_images=True):
        """Logits for `count` drafts after the prompt and the answer so far."""
        _, hidden_states = oracle.forward(parts, answer)
        # With the target's norm, which transformers' own drafting leaves out.
        embed = self.model.get_input_embeddings()
        token_ids = torch.tensor(oracle.inputs(*parts).input_ids[0].tolist() + list(answer))
        embeddings = hidden_states[0] if sees_images else embed(token_ids)
        states, steps = oracle.decoder.norm(hidden_states[-1])[None, :-1], []
        for depth in range(count):
            fed = embeddings[None, depth + 1 :]
            states = self.mtp.forward_layer(depth, states, None, None, inputs_embeds=fed)
            steps.append(self.mtp._project_to_logits(states[0, -1:]))
            embeddings = torch.cat([embeddings, embed(steps[-1].argmax(-1))])
        return oracle.padded(torch.cat(steps))


def make_mtp_head(model):
    """Qwen3.5's config does not have the keys that transformers builds it from."""
    text = model.config.get_text_config()
    text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    return MtpModel(model, 1)


def published_head_tensors(mtp):
    """Its experts are stored one by one, as in Qwen3.5-35B-A3B, whose own are stacked."""
    (module,) = mtp.layers
    tensors = module.mtp_block.state_dict(prefix="mtp.layers.0.")
    for theirs, name in HEAD_NAMES.items():
        tensors[f"mtp.{name}.weight"] = getattr(module, theirs).weight.data
    if f"{EXPERTS}.down_proj" in tensors:
        gates, ups = tensors.pop(f"{EXPERTS}.gate_up_proj").chunk(2, 1)
        stacks = {"gate": gates, "up": ups, "down": tensors.pop(f"{EXPERTS}.down_proj")}
        for part, stack in stacks.items():
            tensors |= {f"{EXPERTS}.{n}.{part}_proj.weight": m.clone() for n, m in enumerate(stack)}
    return tensors


class PlainMtpHead:
    """Qwen3.5's head. It recomputes the whole sequence for every draft."""

    def __init__(self, oracle):
        self.oracle, self.mtp = oracle, make_mtp_head(oracle.model)
        torch.manual_seed(3)
        for parameter in self.mtp.layers.parameters():
            parameter.data = 0.15 * torch.randn(parameter.shape)

    def write(self, folder):
        save_file(published_head_tensors(self.mtp), folder / "mtp.safetensors")

    @torch.no_grad()
    def draft(self, parts, answer, count):
        """Logits for `count` drafts. As in vLLM, a state keeps its token's rotary position."""
        decoder, given = self.oracle.decoder, []
        hook = decoder.rotary_emb.register_forward_pre_hook(lambda _, both: given.append(both[1]))
        _, hidden_states = self.oracle.forward(parts, answer)
        hook.remove()
        positions = given[0].expand(3, 1, -1)[..., :-1]
        states, embeddings = decoder.norm(hidden_states[-1])[None, :-1], hidden_states[0][None, 1:]
        steps = []
        for _ in range(count):
            state = self.mtp.forward_layer(0, states, positions, None, inputs_embeds=embeddings)
            steps.append(self.mtp.shared_head(state[0, -1:]))
            states = torch.cat([states, state[:, -1:]], 1)
            embeddings = torch.cat(
                [embeddings, decoder.embed_tokens(steps[-1].argmax(-1))[None]], 1
            )
            positions = torch.cat([positions, positions[..., -1:] + 1], -1)
        return torch.cat(steps)
