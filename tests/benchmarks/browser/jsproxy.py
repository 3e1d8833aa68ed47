"""What a WebGPU dispatch costs when Python makes each call itself, through JsProxy. Runs in Pyodide."""

from js import GPUBufferUsage, GPUMapMode, Object, Uint32Array, navigator
from pyodide.ffi import run_sync, to_js

from ..timing import seconds_within

COUNTER = """
@group(0) @binding(0) var<storage, read_write> count: u32;
@compute @workgroup_size(1) fn main() { count += 1u; }
"""


def record(**fields):
    return to_js(fields, dict_converter=Object.fromEntries)


def measure(budget):
    """The pipeline and its bind group are made beforehand, which favours the baseline."""
    device = run_sync(
        run_sync(navigator.gpu.requestAdapter(record(powerPreference="high-performance"))).requestDevice()
    )
    queue, made = device.queue, 0
    count = device.createBuffer(record(size=4, usage=GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC))
    staging = device.createBuffer(record(size=4, usage=GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST))
    module = device.createShaderModule(record(code=COUNTER))
    pipeline = device.createComputePipeline(record(layout="auto", compute={"module": module}))
    entries = [{"binding": 0, "resource": {"buffer": count}}]
    group = device.createBindGroup(record(layout=pipeline.getBindGroupLayout(0), entries=entries))

    def dispatch(_):
        nonlocal made
        encoder = device.createCommandEncoder()
        compute = encoder.beginComputePass()
        compute.setPipeline(pipeline)
        compute.setBindGroup(0, group)
        compute.dispatchWorkgroups(1)
        compute.end()
        queue.submit(to_js([encoder.finish()]))
        made += 1

    seconds = seconds_within(budget, dispatch, lambda: run_sync(queue.onSubmittedWorkDone()))
    encoder = device.createCommandEncoder()
    encoder.copyBufferToBuffer(count, 0, staging, 0, 4)
    queue.submit(to_js([encoder.finish()]))
    run_sync(staging.mapAsync(GPUMapMode.READ))
    ran = Uint32Array.new(staging.getMappedRange())[0]
    device.destroy()
    if ran != made:
        raise RuntimeError(f"{made} dispatches were made, but {ran} ran")
    return {"seconds": seconds}
