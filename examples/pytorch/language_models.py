"""Two Hugging Face models on our kernels: a Llama of 1.1 billion parameters, and a mixture of experts of 1.4 billion.

Both are built from their configs with random weights, so nothing is downloaded. Logits, gradients and greedy generation
are checked against eager PyTorch, and a training step is timed against that and against `torch.compile`. It needs
about 30 GB on the GPU. Without one, tiny versions are checked in the simulator.
"""

import argparse
import copy
import gc
import statistics

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

import emit.transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, TOKENS = 4, 2048  # of a timed step

MODELS = {
    # The layers of Llama 3.2 1B, with the vocabulary of Llama 2
    "llama": (LlamaConfig, {
        "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64,
    }),
    # A Qwen3 mixture, in which each token takes 8 of 64 experts
    "experts": (Qwen3MoeConfig, {
        "vocab_size": 32000, "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 4,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
        "num_experts": 64, "num_experts_per_tok": 8,
    }),
}  # fmt: skip
TINY = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2,
    "initializer_range": 0.15,
}  # fmt: skip


def build(name, **changes):
    kind, sizes = MODELS[name]
    torch.manual_seed(0)
    config = kind(**sizes | changes, eos_token_id=None)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def twin(model):
    """Another model over the same parameters."""
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


def on_emit(model):
    """This is all that a program has to add."""
    emit.transformers.register()
    model.set_attn_implementation("emit")
    emit.transformers.swap(model)
    return model


def compiled(model):
    """Layer by layer, which keeps the masks outside: compiled whole, "sdpa" would be given a dense one."""
    for layer in model.model.layers:
        layer.compile(fullgraph=True)
    model.model.norm.compile(fullgraph=True)
    model.loss_function = torch.compile(model.loss_function, fullgraph=True)
    return model


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def results(model, ids, mask):
    """The logits of the tokens that are not padding, and all gradients."""
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    labels = ids.masked_fill(~(real & real.roll(1, 1)), -100)  # Padding predicts nothing.
    output = model.train()(ids, attention_mask=mask, labels=labels, use_cache=False)
    return [output.logits.detach()[real]], torch.autograd.grad(output.loss, list(model.parameters()))


def error(found, exact):
    """Relative, and over all the tensors together."""
    pairs = [((x.float() - y).norm(), y.norm()) for x, y in zip(found, exact, strict=True)]
    return float(torch.tensor(pairs)[:, 0].norm() / torch.tensor(pairs)[:, 1].norm())


def regret(exact, sequences, mask, new):
    """How far the generated tokens' exact logits are below the best, at worst, in standard deviations.

    Random weights give near ties, which any change of rounding may decide the other way.
    """
    mask = torch.nn.functional.pad(mask, (0, new), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = exact(sequences, attention_mask=mask, position_ids=positions, logits_to_keep=new + 1).logits[:, :-1]
    return float(((logits.amax(2) - logits.gather(2, sequences[:, -new:, None])[..., 0]) / logits.std(2)).max())


def check(
    eager, tokens, new, variants=(("plain", lambda x: x), ("checkpointed", checkpointed), ("compiled", compiled))
):
    """bfloat16's error is what eager PyTorch has against the same model in float32. Ours must be about as small."""
    exact = copy.deepcopy(eager).float()
    ids = torch.randint(eager.config.vocab_size, (2, tokens), device=DEVICE)
    padded = (torch.arange(tokens, device=DEVICE) >= torch.tensor([[0], [tokens // 3]], device=DEVICE)).long()
    for padding, mask in (("unpadded", None), ("left-padded", padded)):
        truth = results(exact, ids, mask)
        usual = list(map(error, results(eager, ids, mask), truth))
        for name, prepare in variants:
            ours = list(map(error, results(prepare(on_emit(twin(eager))), ids, mask), truth))
            print(
                f"  {padding}, {name}: the logits' error is {ours[0]:.4f} (eager {usual[0]:.4f}), "
                f"and the gradients' {ours[1]:.4f} (eager {usual[1]:.4f})"
            )
            assert all(mine < 1.5 * theirs for mine, theirs in zip(ours, usual, strict=True))
        del truth
        mask = torch.ones_like(ids) if mask is None else mask
        options = {"attention_mask": mask, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
        with torch.no_grad():
            mine, theirs = (model.eval().generate(ids, **options) for model in (on_emit(twin(eager)), eager))
            regrets = [regret(exact.eval(), sequences, mask, new) for sequences in (mine, theirs)]
        print(
            f"  {padding}, greedy: {int((mine == theirs)[:, tokens:].sum())} of {2 * new} tokens are eager's, and none "
            f"is more than {regrets[0]:.3f} deviations below the best (eager {regrets[1]:.3f})"
        )
        assert regrets[0] < 6 * usual[0]  # Two logits each err by about usual[0] deviations.


def contenders(eager):
    """Training steps by name. Each of PyTorch's is there once for each of its fast attention kernels."""
    ids = torch.randint(eager.config.vocab_size, (BATCH, TOKENS), device=DEVICE)
    optimizer = torch.optim.AdamW(eager.parameters(), lr=0, fused=True)  # Every step then has the same routing.

    def stepper(model, backend=SDPBackend.FLASH_ATTENTION):
        def step():
            with sdpa_kernel(backend):
                model.train()(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    steps = {"emit": stepper(on_emit(twin(eager)))}
    steps["eager, flash"] = stepper(eager)
    steps["eager, cuDNN"] = stepper(eager, SDPBackend.CUDNN_ATTENTION)
    steps["torch.compile, cuDNN"] = stepper(compiled(twin(eager)), SDPBackend.CUDNN_ATTENTION)
    steps["emit and torch.compile"] = stepper(compiled(on_emit(twin(eager))))
    return steps


def race(steps, rounds=5):
    """The contenders take turns, so that all meet the same clocks. A turn is two steps, after one to fill the queue."""
    times, peaks = {name: [] for name in steps}, {}
    for _ in range(rounds):
        for name, step in steps.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.reset_peak_memory_stats()
            step()
            start.record()
            step()
            step()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / 2)
            peaks[name] = torch.cuda.max_memory_allocated()
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, time in medians.items():
        print(f"  {name:24} {time:6.1f} ms, {time / medians['emit']:.2f}x emit's, peak {peaks[name] / 1e9:.1f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, help="only this one")
    chosen = parser.parse_args().model
    for name in [chosen] if chosen else MODELS:
        model = build(name, **({} if DEVICE == "cuda" else TINY))
        print(f"{name}, {model.num_parameters():,} parameters", emit.transformers.swap(twin(model)), sep="\n")
        if DEVICE == "cuda":
            check(model, tokens=256, new=16)
            torch.compiler.reset()  # The timed steps are compiled for their own shape alone.
            gc.collect()
            race(contenders(model))
        else:
            check(model, tokens=12, new=3)
        torch.compiler.reset()
        gc.collect()


if __name__ == "__main__":
    main()
