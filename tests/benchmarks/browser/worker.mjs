onmessage = async ({ data: { module, name, args } }) => {
  let contender;
  try {
    contender = await import(`/bench/${module}.mjs`);
    postMessage({ value: await contender[name](...args) });
  } catch (error) {
    postMessage({ error: String(error?.message ?? error).trim().slice(-1500), recovers: contender?.recovers });
  }
};
