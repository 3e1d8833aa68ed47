  // The row that the id `named` stands for. One out of range, on either side, comes out as p.length or more.
#if WRAPS
  let wrapped = select(named, named + p.length, named >= 0x80000000u);
#else
  let wrapped = named;
#end
