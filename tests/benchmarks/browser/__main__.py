"""linmat, called from Python in Pyodide, beside onnxruntime-web, TensorFlow.js and jax-js in one browser.

python -m tests.benchmarks.browser.fetch
python -m tests.benchmarks.browser --browser "chromium --headless --enable-unsafe-webgpu"

Only the first needs a network. The second needs NumPy, and takes cuBLAS and CUDA's copy from PyTorch if it is there.
Progress goes to stderr and the report to stdout. A wrong result, a rate above the chip's peak, an error or a hang
costs that measurement and fails the run; a missed target does not.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .. import cases, in_browser, scoreboard
from ..cuda_baselines import open_cuda
from . import fetch
from .remote import ContenderError, Remote

# A peer's module, and its folder of fetched files.
PEERS = {
    "onnxruntime-web (native)": ("ort-native", "ort"),
    "onnxruntime-web (JSEP)": ("ort-jsep", "ort"),
    "TensorFlow.js": ("tfjs", "tfjs"),
    "jax-js": ("jax", "jax"),
}


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    in_browser.add_arguments(parser)
    scoreboard.add_arguments(parser)
    parser.add_argument("--peers", type=Path, default=fetch.FOLDER, metavar="DIR", help="where `fetch` put them")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--timeout", type=float, default=40, help="seconds after which one measurement has hung")
    return parser.parse_args()


def as_json(case):
    return case._asdict() | {"operands": cases.layout(case), "rows": list(case.sampled_rows)}


def record_ours(board, remote):
    for case in board.cases:
        board.record(case, scoreboard.OURS, partial(remote.call, "linmat", "measure", case._asdict(), board.budget))
    for case in board.wanting(cases.PROXY):
        board.record(case, cases.PROXY, partial(remote.call, "linmat", "dispatch", board.budget))


def record_baselines(board, remote, cuda):
    for case in board.wanting(cases.TRANSFERS):
        board.record(case, scoreboard.BARE, partial(remote.call, "bare", "transfer", as_json(case), 3 * board.budget))
    if cuda:
        board.record_cuda(cuda)
    elif board.wanting(cases.COPY):
        board.facts["Copy bandwidth"] = "WebGPU's copyBufferToBuffer, which may be slower than CUDA's copy"
        board.record(board.copy, cases.COPY, partial(remote.call, "bare", "copy", as_json(board.copy), board.budget))


def record_peer(board, remote, peer, module):
    for case in board.wanting(cases.PEER):
        work = as_json(case)
        try:
            ways = remote.call(module, "ways", work)
        except ContenderError as error:
            board.keep(scoreboard.Cell(case, peer, failure=str(error)))
            continue
        if not ways:
            board.facts[f"{peer} in {case.dtype}"] = "not supported here"
        for way in ways:
            board.record(case, peer, partial(remote.call, module, "measure", work, way, board.budget), way)


def main():
    arguments = parse()
    board = scoreboard.Scoreboard(cases.select(cases.IN_BROWSER, arguments.only, arguments.small), arguments)
    peers = PEERS if board.wanting(cases.PEER) and not arguments.no_peers else {}
    try:
        versions = {peer: (arguments.peers / folder / "version").read_text() for peer, (_, folder) in peers.items()}
    except FileNotFoundError as error:
        raise SystemExit(f"{error.filename} is missing. Run `python -m {fetch.__name__}`, or give --peers.") from None

    with Remote(arguments) as remote, ThreadPoolExecutor() as threads:
        # Both take seconds to load.
        loading = threads.submit(open_cuda)
        try:
            ours = remote.call("linmat", "describe")
        except (ContenderError, OSError) as error:
            raise SystemExit(f"linmat did not start on the browser's WebGPU: {error}") from None
        cuda = board.meet(ours, loading.result())
        board.facts |= {"Browser": ours["browser"], "Pyodide": ours["pyodide"], **versions}
        record_ours(board, remote)
        record_baselines(board, remote, cuda)
        for peer, (module, _) in peers.items():
            record_peer(board, remote, peer, module)
    board.finish(skipped=[] if peers else [cases.PEER])


if __name__ == "__main__":
    main()
