// Every cell that is asked to run either runs or loses its [*].

// Until a notebook has its kernel, JupyterLab drops what it is asked to run.
application.then(({ commands, shell }) => {
  wrap(commands, "execute", (execute, id, args) => {
    const context = shell.currentWidget?.sessionContext;
    const early = id.startsWith("notebook:run-") && context && !context.hasNoKernel && !context.session?.kernel;
    return early ? context.ready.then(() => execute(id, args)) : execute(id, args);
  });
});

// When a cell fails, JupyterLite drops all that wait behind it and never answers them. It does so even if that cell has
// been asked to run again, as by Run All, so that nobody sees the failure.
onEachKernel((kernel, client) => {
  const isAwaited = ({ msg_id }) => sessionsOf(kernel.id).some(({ session }) => session.kernel._futures.has(msg_id));

  wrap(kernel, "_sendMessage", (send, message) => {
    if (message.header.msg_type === "execute_reply" && message.content.status === "error") {
      // This cause keeps JupyterLite from dropping anything, and the reason below makes it answer what we drop.
      message.metadata.cause = "interrupt";
      if (isAwaited(message.parent_header)) {
        const queue = client._mutexMap.get(kernel.id);
        client._cancelReason.set(queue, "interrupt-subsequent");
        queue.cancel();
      }
    }
    send(message);
  });
});
