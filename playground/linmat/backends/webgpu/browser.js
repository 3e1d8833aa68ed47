// The JavaScript half of the browser driver. Python crosses into it once for each batch, upload or read.
// The file is one expression: browser.py evaluates it, and calls `describe` and `open` on the result.
// Python names GPU objects by integers, which cross for free and need no proxy.
(() => {
  const MAX_BIND_GROUPS = 4096;
  const MAX_KEPT_STAGING = 64 << 20;
  const MAX_UNSENT_BYTES = 8 << 20;
  const UPLOAD_STAGES = 4;
  const STORAGE_PATIENCE_MS = 3000;
  const NO_ROOM = "no room: ";
  const MATRICES = "chromium-experimental-subgroup-matrix";
  const WANTED_FEATURES = ["timestamp-query", "shader-f16", "subgroups", MATRICES];

  const requestAdapter = () => navigator.gpu.requestAdapter({ powerPreference: "high-performance" });

  // Lends `use` the bytes of a Python buffer. Growing the heap detaches the view, so it must not outlive the call.
  function withBytes(proxy, use) {
    const buffer = proxy.getBuffer("u8");
    try {
      return use(buffer.data);
    } finally {
      buffer.release();
    }
  }

  // Promises the result of one request to our IndexedDB store, or undefined where storage is refused or does not answer.
  function withNotes(mode, request) {
    return new Promise((resolve) => {
      setTimeout(resolve, STORAGE_PATIENCE_MS);
      const opening = indexedDB.open("linmat", 1);
      opening.onerror = () => resolve();
      opening.onupgradeneeded = () => opening.result.createObjectStore("notes");
      opening.onsuccess = () => {
        const transaction = opening.result.transaction("notes", mode);
        const made = request(transaction.objectStore("notes"));
        transaction.oncomplete = () => resolve(made.result);
        transaction.onabort = () => resolve();
        opening.result.close();
      };
    }).catch(() => undefined);
  }

  // Promises a line for each of the compiler's errors. In Firefox nothing else gives their reason or place.
  async function compilerErrors(module) {
    const { messages } = await module.getCompilationInfo();
    const errors = messages.filter(({ type }) => type === "error");
    const place = ({ lineNum, linePos }) => (lineNum ? `${lineNum}:${linePos} ` : "");
    return errors.map((error) => `\n${place(error)}${error.message}`).join("");
  }

  class Driver {
    objects = new Map();
    bindGroups = new Map();
    bindGroupsMade = 0;
    // Errors arrive after the call that caused them. A read waits for these, so it never returns dropped work's zeros.
    verdicts = new Set();
    unsentBytes = 0;
    // Buffers that large uploads pass through, the longest unused first. Each is mapped again once the GPU has read it.
    stages = [];
    params = null;
    staging = null;
    queries = null;
    failure = null;

    constructor(device, info, onFailure) {
      this.device = device;
      this.info = info;
      this.onFailure = onFailure;
      device.lost.then((info) => this.fail(`${info.message || "the browser ended it"} (${info.reason})`));
      device.onuncapturederror = (event) => this.fail(event.error.message);
    }

    // The optional features under the names that driver.py gives them, with spaces between.
    features() {
      const { device, info } = this;
      const speaks = (name) => navigator.gpu.wgslLanguageFeatures?.has(name);
      const f16 = device.features.has("shader-f16");
      const subgroups = device.features.has("subgroups") && speaks("subgroup_id");
      const suits = (c) => [c.componentType, c.resultComponentType, c.M, c.N, c.K].join() === "f16,f32,16,16,16";
      const matrices = device.features.has(MATRICES) && [...(info.subgroupMatrixConfigs ?? [])].some(suits);
      const found = {
        "integer-dot": speaks("packed_4x8_integer_dot_product"),
        "shader-f16": f16,
        subgroups,
        "subgroup-matrix": matrices && f16 && subgroups && info.subgroupMinSize === 32 && info.subgroupMaxSize === 32,
      };
      return Object.keys(found).filter((name) => found[name]).join(" ");
    }

    fail(message) {
      if (this.failure !== null) return;
      this.failure = message;
      this.onFailure(message);
      this.device.destroy();
    }

    // Runs `work`, and promises the message of the first error that it caused, or "". `details` promises more on it.
    async attempt(work, prefix, details = () => "") {
      const filters = ["validation", "internal", "out-of-memory"];
      for (const filter of filters) this.device.pushErrorScope(filter);
      let thrown = "";
      try {
        work();
      } catch (error) {
        thrown = String(error);
      }
      const errors = await Promise.all(filters.map(() => this.device.popErrorScope().catch((error) => error)));
      const message = thrown || (errors.find((error) => error)?.message ?? "");
      return message && prefix + message + (await details());
    }

    // With `answer`, the caller waits for the promise and handles the error. Without, an error ends the device.
    run(work, answer = false, prefix = "", details) {
      if (answer) return this.attempt(work, prefix, details);
      const verdict = this.attempt(work, prefix, details).then(async (message) => {
        // An earlier error, which may have caused this one, can still be waiting for its details.
        const pending = message ? [...this.verdicts] : [];
        for (const earlier of pending.slice(0, pending.indexOf(verdict))) await earlier;
        this.verdicts.delete(verdict);
        if (message) this.fail(message);
      });
      this.verdicts.add(verdict);
    }

    createBuffer(id, size, answer) {
      const { STORAGE, COPY_SRC, COPY_DST, QUERY_RESOLVE } = GPUBufferUsage;
      const usage = STORAGE | COPY_SRC | COPY_DST | QUERY_RESOLVE;
      return this.run(() => this.objects.set(id, this.device.createBuffer({ size, usage })), answer);
    }

    createParams(id, size) {
      const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
      this.run(() => this.objects.set(id, (this.params = this.device.createBuffer({ size, usage }))));
    }

    release(id) {
      const object = this.objects.get(id);
      this.objects.delete(id);
      object?.destroy?.();
    }

    write(id, offset, data) {
      this.run(() => {
        withBytes(data, (bytes) => {
          this.device.queue.writeBuffer(this.objects.get(id), offset, bytes);
          this.unsentBytes += bytes.length;
        });
        // Chromium holds a copy of every write until a submit or the end of the task, and a cell is one long task.
        if (this.unsentBytes >= MAX_UNSENT_BYTES) {
          this.device.queue.submit([]);
          this.unsentBytes = 0;
        }
      });
    }

    // Promises that `writeStaged` will find a free stage, or that there is room for one more.
    async awaitStage() {
      if (this.stages.length >= UPLOAD_STAGES) await this.stages[0].mapping;
    }

    // `write`, for pieces of one size. writeBuffer would take fresh memory for each, in both of the browser's processes.
    writeStaged(id, offset, data) {
      this.run(() => withBytes(data, (bytes) => {
        const size = bytes.length;
        const usage = GPUBufferUsage.MAP_WRITE | GPUBufferUsage.COPY_SRC;
        const buffer = this.stages[0]?.free
          ? this.stages.shift().buffer
          : this.device.createBuffer({ size, usage, mappedAtCreation: true });
        new Uint8Array(buffer.getMappedRange()).set(bytes);
        buffer.unmap();
        const encoder = this.device.createCommandEncoder();
        encoder.copyBufferToBuffer(buffer, 0, this.objects.get(id), offset, size);
        this.device.queue.submit([encoder.finish()]);
        const stage = { buffer, free: false };
        stage.mapping = this.map(buffer, size, GPUMapMode.WRITE, "an upload").then((failure) => {
          if (failure) this.fail(failure);
          stage.free = !failure;
        });
        this.stages.push(stage);
      }));
    }

    createPipeline(id, code, access, answer) {
      let module;
      return this.run(() => {
        module = this.device.createShaderModule({ code });
        const types = ["uniform", ...[...access].map((mode) => (mode === "w" ? "storage" : "read-only-storage"))];
        const layout = this.device.createBindGroupLayout({
          entries: types.map((type, binding) => ({
            binding,
            visibility: GPUShaderStage.COMPUTE,
            buffer: { type, hasDynamicOffset: binding === 0 },
          })),
        });
        const pipeline = this.device.createComputePipeline({
          layout: this.device.createPipelineLayout({ bindGroupLayouts: [layout] }),
          compute: { module, entryPoint: "main" },
        });
        this.objects.set(id, { pipeline, layout });
      }, answer, "compiling a shader failed: ", () => (module ? compilerErrors(module) : ""));
    }

    createDispatch(id, pipelineId, paramsBytes, windowsJson) {
      this.objects.set(id, { ...this.objects.get(pipelineId), paramsBytes, windows: JSON.parse(windowsJson) });
    }

    // From `at` on, `words` holds a dispatch's id and then its buffers' ids. Each leads one level into `bindGroups`.
    bindGroup(dispatch, words, at) {
      const last = at + dispatch.windows.length;
      let level = this.bindGroups;
      for (let i = at; i < last; i++) level = level.get(words[i]) ?? level.set(words[i], new Map()).get(words[i]);
      let group = level.get(words[last]);
      if (!group) {
        const resources = dispatch.windows.map(([offset, size], i) => {
          const buffer = this.objects.get(words[at + i + 1]);
          return { buffer, offset, size: Math.min(size, buffer.size - offset) };
        });
        const params = { buffer: this.params, size: dispatch.paramsBytes };
        const entries = [params, ...resources].map((resource, binding) => ({ binding, resource }));
        level.set(words[last], (group = this.device.createBindGroup({ layout: dispatch.layout, entries })));
        if (++this.bindGroupsMade % MAX_BIND_GROUPS === 0) this.bindGroups.clear();
      }
      return group;
    }

    // `batch` is 32-bit words: `length` of them for the dispatches, and then the ids that Python has dropped.
    // A dispatch is the offset of its parameters, its grid's width and height, its id, and its buffers' ids.
    submit(batch, length, timestampsId, timestampsOffset) {
      const words = withBytes(batch, (bytes) => new Uint32Array(bytes.slice().buffer));
      this.run(() => {
        const descriptor = {};
        if (timestampsId) {
          this.queries ??= this.device.createQuerySet({ type: "timestamp", count: 2 });
          descriptor.timestampWrites = { querySet: this.queries, beginningOfPassWriteIndex: 0, endOfPassWriteIndex: 1 };
        }
        const encoder = this.device.createCommandEncoder();
        const pass = encoder.beginComputePass(descriptor);
        let current = null;
        for (let at = 0; at < length; ) {
          const dispatch = this.objects.get(words[at + 3]);
          if (dispatch.pipeline !== current) pass.setPipeline((current = dispatch.pipeline));
          pass.setBindGroup(0, this.bindGroup(dispatch, words, at + 3), words, at, 1);
          pass.dispatchWorkgroups(words[at + 1], words[at + 2]);
          at += 4 + dispatch.windows.length;
        }
        pass.end();
        const stamps = this.objects.get(timestampsId);
        if (stamps) encoder.resolveQuerySet(this.queries, 0, 2, stamps, timestampsOffset);
        this.device.queue.submit([encoder.finish()]);
      });
      for (const id of words.subarray(length)) this.release(id);
    }

    // Queues a copy into a staging buffer, which `finishRead` then finds under `id`. Promises a failure, or "".
    async startRead(id, sourceId, offset, size, room) {
      let staging = this.staging;
      this.staging = null;
      let refusal = "";
      if (!staging || staging.size < size) {
        staging?.destroy();
        staging = null;
        const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
        refusal = this.attempt(() => (staging = this.device.createBuffer({ size: room, usage })), NO_ROOM);
      }
      this.objects.set(id, staging);
      // The copy must keep its place in the queue, so it cannot wait to hear whether there was room.
      let mapped = "";
      const copied = this.attempt(() => {
        const encoder = this.device.createCommandEncoder();
        encoder.copyBufferToBuffer(this.objects.get(sourceId), offset, staging, 0, size);
        this.device.queue.submit([encoder.finish()]);
        mapped = this.map(staging, size, GPUMapMode.READ, "a read");
      }, "a read failed: ");
      const verdicts = Promise.all(this.verdicts);
      const [noRoom, notCopied, notMapped] = await Promise.all([refusal, copied, mapped, verdicts]);
      if (noRoom) return this.failure ?? noRoom;
      // A read that Python gave up on was released, which is no fault of the device.
      if (notCopied || (notMapped && this.objects.has(id))) this.fail(notCopied || notMapped);
      return this.failure ?? "";
    }

    // Promises a failure, or "".
    async map(staging, size, mode, purpose) {
      // Firefox looks for finished work at each submit, and otherwise only every 100 ms.
      const nudging = /Firefox/.test(navigator.userAgent) && setInterval(() => this.device.queue.submit([]), 1);
      try {
        await staging.mapAsync(mode, 0, size);
        return "";
      } catch (error) {
        return `${purpose} failed: ${error.message}`;
      } finally {
        if (nudging) clearInterval(nudging);
      }
    }

    finishRead(id, size, skip, into) {
      const staging = this.objects.get(id);
      this.objects.delete(id);
      withBytes(into, (bytes) => bytes.set(new Uint8Array(staging.getMappedRange(0, size), skip, bytes.length)));
      staging.unmap();
      if (this.staging || staging.size > MAX_KEPT_STAGING) staging.destroy();
      else this.staging = staging;
    }
  }

  return {
    // JSON: the fields of identity.py's `Identity`, or why there is no adapter.
    async describe() {
      if (!globalThis.navigator?.gpu) return JSON.stringify({ missing: "api" });
      const adapter = await requestAdapter();
      if (!adapter) return JSON.stringify({ missing: "adapter" });
      const { info } = adapter;
      const limits = {};
      for (const name in adapter.limits) limits[name] = adapter.limits[name];
      return JSON.stringify({
        name: [info.vendor, info.architecture, info.description || info.device].filter(Boolean).join(" "),
        fallback: Boolean(info.isFallbackAdapter ?? adapter.isFallbackAdapter),
        features: [...adapter.features],
        limits,
        subgroups: [info.subgroupMinSize ?? 4, info.subgroupMaxSize ?? 128],
        user_agent: navigator.userAgent,
      });
    },

    readNotes: async (name) => String((await withNotes("readonly", (store) => store.get(name))) ?? ""),

    writeNotes: async (name, text) => (await withNotes("readwrite", (store) => store.put(text, name))) !== undefined,

    // An adapter gives only one device, so each opening asks for a new adapter.
    async open(full, limitNames, onFailure) {
      const adapter = await requestAdapter();
      if (!adapter) throw new Error("the browser no longer offers a WebGPU adapter");
      const names = full ? limitNames.split(",") : [];
      const device = await adapter.requestDevice({
        requiredLimits: Object.fromEntries(names.map((name) => [name, adapter.limits[name]])),
        requiredFeatures: full ? WANTED_FEATURES.filter((name) => adapter.features.has(name)) : [],
      });
      return new Driver(device, adapter.info, onFailure);
    },
  };
})()
