"""Writes schemas.txt and program.pt2 with whichever trueattn is on the path."""

import json
from pathlib import Path

import torch

from trueattn.torch import attention, functional


class Model(torch.nn.Module):
    """Holds every operand of attention, and every layer."""

    def forward(self, q, k, v, bias, sinks, weight, ids, lengths):
        out, lse = attention(
            q, k, v, bias=bias, mask=bias > -1, causal=True, window=(4, None),
            q_offset=lengths - 5, q_lengths=lengths, kv_lengths=lengths, q_segment_ids=ids,
            kv_segment_ids=ids, scale=0.4, softcap=3.0, alibi_slopes=weight[:2].detach().abs(),
            sinks=sinks, dropout=0.3, seed=2**40 + 7, dropout_origin=(1, 2, 3, 4), return_lse=True,
        )  # fmt: skip
        out = out + attention(q, k, v, q_positions=ids * 3, causal=True)
        x = functional.gelu(functional.layer_norm(out, (4,), weight))
        x = functional.log_softmax(functional.max_pool2d(x, (2, 1)), -1).flatten(0, 2)
        return out, functional.cross_entropy(x, ids.flatten() % 4) + lse.mean()


def results_of(module, inputs):
    out, loss = module(*inputs)
    return [out, loss, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])]


def main():
    folder = Path(__file__).parent
    names = [name for name in torch._C._dispatch_get_all_op_names() if "trueattn::" in name]
    operators = [getattr(torch.ops.trueattn, name.partition("::")[2]) for name in sorted(names)]
    (folder / "schemas.txt").write_text("".join(f"{x.default._schema}\n" for x in operators))

    torch.manual_seed(0)
    shapes = [(2, 6, 2, 4), (2, 6, 1, 4), (2, 6, 1, 4), (2, 6, 6), (2,), (4,)]
    floats = [torch.randn(shape, requires_grad=True) for shape in shapes]
    inputs = (*floats, torch.tensor([[0, 0, 0, 1, 1, 1]] * 2), torch.tensor([6, 5]))
    program = torch.export.export(Model(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds paths.
    results = json.dumps([x.tolist() for x in results_of(Model(), inputs)])
    torch.export.save(program, folder / "program.pt2", extra_files={"results": results})


if __name__ == "__main__":
    main()
