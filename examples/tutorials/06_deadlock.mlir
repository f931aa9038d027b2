// One core adds 1 to 256 integers, 64 at a time. It has a bug, which 06_deadlock.py finds.
// Each buffer has two locks: its writer takes `free` and gives `full`, its reader the reverse.
// In use_lock, action 2 acquires and action 1 releases. Direction 0 is into memory, 1 out of it.
"builtin.module"() ({
  "aie.device"() <{device = 5 : i32, sym_name = "main"}> ({
    %shim = "aie.tile"() <{col = 0 : i32, row = 0 : i32}> : () -> index
    %tile = "aie.tile"() <{col = 0 : i32, row = 2 : i32}> : () -> index
    %in = "aie.buffer"(%tile) <{sym_name = "in"}> : (index) -> memref<64xi32>
    %out = "aie.buffer"(%tile) <{sym_name = "out"}> : (index) -> memref<64xi32>
    %in_free = "aie.lock"(%tile) <{init = 1 : i32, lockID = 0 : i32, sym_name = "in_free"}> : (index) -> index
    %in_full = "aie.lock"(%tile) <{init = 0 : i32, lockID = 1 : i32, sym_name = "in_full"}> : (index) -> index
    %out_free = "aie.lock"(%tile) <{init = 1 : i32, lockID = 2 : i32, sym_name = "out_free"}> : (index) -> index
    %out_full = "aie.lock"(%tile) <{init = 0 : i32, lockID = 3 : i32, sym_name = "out_full"}> : (index) -> index
    "aie.flow"(%shim, %tile) <{dest_bundle = 1 : i32, dest_channel = 0 : i32, source_bundle = 1 : i32, source_channel = 0 : i32}> : (index, index) -> ()
    "aie.flow"(%tile, %shim) <{dest_bundle = 1 : i32, dest_channel = 0 : i32, source_bundle = 1 : i32, source_channel = 0 : i32}> : (index, index) -> ()

    %dma = "aie.mem"(%tile) ({
      %one = "arith.constant"() <{value = 1 : i32}> : () -> i32
      %first = "aie.dma_start"()[^receive, ^next] <{channel_dir = 0 : i32, channel_index = 0 : i32, repeat_count = 0 : i32}> : () -> i1
    ^receive:
      "aie.use_lock"(%in_free, %one) <{action = 2 : i32}> : (index, i32) -> ()
      "aie.dma_bd"(%in) <{operandSegmentSizes = array<i32: 1, 0, 0, 0, 0>, static_len = 64 : i32, static_offset = 0 : i32}> : (memref<64xi32>) -> ()
      "aie.use_lock"(%in_full, %one) <{action = 1 : i32}> : (index, i32) -> ()
      "aie.next_bd"()[^receive] : () -> ()
    ^next:
      %second = "aie.dma_start"()[^send, ^end] <{channel_dir = 1 : i32, channel_index = 0 : i32, repeat_count = 0 : i32}> : () -> i1
    ^send:
      "aie.use_lock"(%out_full, %one) <{action = 2 : i32}> : (index, i32) -> ()
      "aie.dma_bd"(%out) <{operandSegmentSizes = array<i32: 1, 0, 0, 0, 0>, static_len = 64 : i32, static_offset = 0 : i32}> : (memref<64xi32>) -> ()
      "aie.use_lock"(%out_free, %one) <{action = 1 : i32}> : (index, i32) -> ()
      "aie.next_bd"()[^send] : () -> ()
    ^end:
      "aie.end"() : () -> ()
    }) : (index) -> index

    %core = "aie.core"(%tile) ({
      %one = "arith.constant"() <{value = 1 : i32}> : () -> i32
      %c0 = "arith.constant"() <{value = 0 : index}> : () -> index
      %c1 = "arith.constant"() <{value = 1 : index}> : () -> index
      %c64 = "arith.constant"() <{value = 64 : index}> : () -> index
      %for_ever = "arith.constant"() <{value = 9223372036854775807 : index}> : () -> index
      "scf.for"(%c0, %for_ever, %c1) ({
      ^round(%round: index):
        "aie.use_lock"(%in_full, %one) <{action = 2 : i32}> : (index, i32) -> ()
        "aie.use_lock"(%out_free, %one) <{action = 2 : i32}> : (index, i32) -> ()
        "scf.for"(%c0, %c64, %c1) ({
        ^element(%i: index):
          %value = "memref.load"(%in, %i) : (memref<64xi32>, index) -> i32
          %sum = "arith.addi"(%value, %one) : (i32, i32) -> i32
          "memref.store"(%sum, %out, %i) : (i32, memref<64xi32>, index) -> ()
          "scf.yield"() : () -> ()
        }) : (index, index, index) -> ()
        "aie.use_lock"(%out_full, %one) <{action = 1 : i32}> : (index, i32) -> ()
        // The end of a round.
        "scf.yield"() : () -> ()
      }) : (index, index, index) -> ()
      "aie.end"() : () -> ()
    }) : (index) -> index

    "aie.runtime_sequence"() <{sym_name = "run"}> ({
    ^start(%x: memref<256xi32>, %y: memref<256xi32>):
      %read = "aiex.dma_configure_task"(%shim) <{channel = 0 : i32, direction = 1 : i32, operandSegmentSizes = array<i32: 1, 0, 0>}> ({
        "aie.dma_bd"(%x) <{bd_id = 0 : i32, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0>, static_len = 256 : i32, static_offset = 0 : i32}> : (memref<256xi32>) -> ()
        "aie.end"() : () -> ()
      }) : (index) -> index
      %write = "aiex.dma_configure_task"(%shim) <{channel = 0 : i32, direction = 0 : i32, issue_token = true, operandSegmentSizes = array<i32: 1, 0, 0>}> ({
        "aie.dma_bd"(%y) <{bd_id = 1 : i32, operandSegmentSizes = array<i32: 1, 0, 0, 0, 0>, static_len = 256 : i32, static_offset = 0 : i32}> : (memref<256xi32>) -> ()
        "aie.end"() : () -> ()
      }) : (index) -> index
      "aiex.dma_start_task"(%read) : (index) -> ()
      "aiex.dma_start_task"(%write) : (index) -> ()
      "aiex.dma_await_task"(%write) : (index) -> ()
    }) : () -> ()
    "aie.end"() : () -> ()
  }) : () -> ()
}) : () -> ()
