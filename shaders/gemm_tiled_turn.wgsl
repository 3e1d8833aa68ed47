    // The fetched slice takes its place in workgroup memory.
#if STAGES == 1
    workgroupBarrier();
#end
#for x, j in JOBS
    if (${x}${j}_busy) { ${x}_stash(other, ${x}${j}, ${x}_decode_whole(${REGISTERS[x, j]}, 0u, 0u)); }
#end
    workgroupBarrier();
