"""Tiny random checkpoints, written by transformers so that the real loading code reads them."""

import io
import json
import random
import shutil

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NUM_LAYERS, WIDTH, VOCAB_SIZE = 8, 32, 304
SPECIAL_TOKENS = [
    "<s>",
    "<end_of_utterance>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
BOS, EOS, IMAGE = 256, 257, 258
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def tokenizer(special_tokens=SPECIAL_TOKENS):
    """One token for each byte, so that every character beyond ASCII is split."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<end_of_utterance>"
    )


def sizes(**changes):
    return {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": WIDTH,
        "intermediate_size": 48,
        "num_hidden_layers": NUM_LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    } | changes


def llama_config(**changes):
    return transformers.LlamaConfig(**sizes(**changes))


def write_llama(folder, **changes):
    return write_text_model(folder, "llama", **changes)


def causal_lm_class(config):
    """transformers' auto class lacks Mistral 4."""
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return known.get(type(config), None) or transformers.Mistral4ForCausalLM


def write_text_model(folder, model_type, dtype=torch.float32, max_shard_size="1GB", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes(**changes))
    model = causal_lm_class(config)._from_config(config)
    roughen(model).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    words = tokenizer()
    words.chat_template = TEMPLATE
    words.save_pretrained(folder)
    return folder


def write_idefics3(folder, tied=False):
    """Four rows a tile. A wide or tall image has three tiles, and a square one five."""
    torch.manual_seed(0)
    config = transformers.Idefics3Config(
        text_config=llama_config(tie_word_embeddings=tied).to_dict(),
        vision_config={
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 16,
            "patch_size": 4,
        },
        scale_factor=2,
        image_token_id=IMAGE,
        pad_token_id=None,
        tie_word_embeddings=tied,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    model.generation_config.eos_token_id = EOS
    roughen(model).save_pretrained(folder)
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    transformers.Idefics3Processor(images, tokenizer(), 4, TEMPLATE).save_pretrained(folder)
    return folder


def roughen(model):
    """Fresh norms are ones and fresh biases zeros, which would hide one that is misplaced."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        else:
            parameter.data.normal_(std=0.15)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a fresh state forgets at once, which would hide a wrong one
            parameter.data.uniform_(-4, -2)
    for name, buffer in model.named_buffers():
        if name.endswith("bias"):
            buffer.normal_(std=0.15)
    model.get_input_embeddings().weight.data *= 16  # else greedy text soon repeats one token
    if not getattr(model.config, "tie_word_embeddings", False):
        # So that no greedy answer is too short to show a fault.
        model.get_output_embeddings().weight.data[EOS] = 0
    return model


def write_drafter(folder, aux_layer_ids=(2, 4, 5), layer=None, without=(), **options):
    """A random Eagle-3 checkpoint in the speculators format."""
    torch.manual_seed(1)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    layer = llama_config(**shape, head_dim=8).to_dict() | (layer or {})
    width, draft_vocab_size = layer["hidden_size"], options.get("draft_vocab_size", 100)
    shapes = {
        "embed_tokens": (layer["vocab_size"], width),
        "fc": (width, len(aux_layer_ids) * width),
        "layers.0.hidden_norm": (width,),
        "norm": (width,),
        "lm_head": (draft_vocab_size, width),
    }
    if options.get("norm_before_fc"):
        shapes["input_norm"] = (len(aux_layer_ids) * width,)
    if options.get("fc_norm"):
        shapes |= {f"fc_norm.{aux_index}": (width,) for aux_index in range(len(aux_layer_ids))}
    for number in range(layer["num_hidden_layers"]):
        fed = 2 * width if number == 0 else width
        parts = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (16, fed),
            "self_attn.k_proj": (8, fed),
            "self_attn.v_proj": (8, fed),
            "self_attn.o_proj": (width, 16),
            "mlp.gate_proj": (48, width),
            "mlp.up_proj": (48, width),
            "mlp.down_proj": (width, 48),
        }
        shapes |= {f"layers.{number}.{name}": shape for name, shape in parts.items()}
    tensors = {
        f"{name}.weight": 0.2 * torch.randn(shape) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    kept = torch.randperm(layer["vocab_size"])[:draft_vocab_size].sort().values
    tensors["d2t"] = kept - torch.arange(draft_vocab_size)
    config = {
        "speculators_model_type": "eagle3",
        "speculators_config": {"proposal_methods": [{"speculative_tokens": 3}]},
        "transformer_layer_config": layer,
        "draft_vocab_size": draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": list(aux_layer_ids),
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | options))
    save_file({n: t for n, t in tensors.items() if n not in without}, folder / "model.safetensors")
    return folder


def flatten_drafter(source, folder, tensors=None, pickled=False, **keys):
    """The same drafter as EAGLE, SpecForge and AngelSlim would store it, without its layer ids."""
    config = json.loads((source / "config.json").read_text())
    flat = config["transformer_layer_config"] | {"draft_vocab_size": config["draft_vocab_size"]}
    flat["rope_theta"] = flat.pop("rope_parameters")["rope_theta"]
    stored = load_file(source / "model.safetensors") | (tensors or {})
    stored = {n.replace("layers.0.", "midlayer."): t for n, t in stored.items() if t is not None}
    folder.mkdir(exist_ok=True)
    flat = {key: value for key, value in (flat | keys).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(flat))
    if pickled:
        torch.save(stored, folder / "pytorch_model.bin")
    else:
        save_file(stored, folder / "model.safetensors")
    return folder


def shuffle_drafter(source, folder):
    """A copy with the numbers of each matrix in random order."""
    torch.manual_seed(0)
    shuffled = {
        name: t.flatten()[torch.randperm(t.numel())].view_as(t) if t.ndim == 2 else t
        for name, t in load_file(source / "model.safetensors").items()
    }
    save_file(shuffled, folder / "model.safetensors")
    shutil.copy(source / "config.json", folder)


def image(seed, size=(40, 16)):
    noise = random.Random(seed).randbytes(size[0] * size[1] * 3)
    return to_file(Image.frombytes("RGB", size, noise))


def to_file(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


WIDE, TALL, OTHER_WIDE = image(1), image(2, (14, 36)), image(3)
