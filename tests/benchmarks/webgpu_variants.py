"""Times every candidate WGSL variant on tuning's largest problems, to fill the tables in backends/webgpu/tuning.py.

python -m tests.benchmarks.webgpu_variants
python -m tests.benchmarks.in_browser --browser CMD "from tests.benchmarks.webgpu_variants import run; await run()"
"""

import asyncio

import linmat as lm
from linmat.backends.webgpu.trials import Trial
from linmat.backends.webgpu.tuner import CONTESTS
from linmat.backends.webgpu.tuning import CANDIDATES


async def run(device="webgpu"):
    await lm.init()
    backend = lm.zeros(1, device=device).device.backend
    for field, contest in CONTESTS.items():
        problem = contest.problems[-1]
        trial = Trial(backend, problem, backend.can_block())
        print(f"{contest.work}: {problem}")
        for variant in filter(backend.target.offers, CANDIDATES[field]):
            seconds = await trial.seconds(backend.target._replace(forced=variant), 0.1)
            rates = f"{problem.flops / seconds / 1e12:5.1f} TFLOP/s {problem.nbytes / seconds / 1e9:5.0f} GB/s"
            print(f"  {rates}  {variant.name}", flush=True)


if __name__ == "__main__":
    asyncio.run(run())
