// A core that copies what a memtile sends it. The tests of the verifier each break one thing in it.
"aie.device"() ({
  %shim = "aie.tile"() {col = 0 : i32, row = 0 : i32} : () -> index
  %memtile = "aie.tile"() {col = 0 : i32, row = 1 : i32} : () -> index
  %core = "aie.tile"() {col = 0 : i32, row = 2 : i32} : () -> index
  %east = "aie.tile"() {col = 1 : i32, row = 2 : i32} : () -> index
  %north = "aie.tile"() {col = 0 : i32, row = 3 : i32} : () -> index
  %staged = "aie.buffer"(%memtile) {address = 0 : i32, sym_name = "staged"} : (index) -> memref<8192xbf16>
  %slot = "aie.buffer"(%core) {address = 1024 : i32, sym_name = "slot"} : (index) -> memref<1024xi32>
  %kept = "aie.buffer"(%north) {address = 8192 : i32, sym_name = "kept"} : (index) -> memref<64xi32>
  %empty = "aie.lock"(%core) {init = 1 : i32, lockID = 0 : i32} : (index) -> index
  %full = "aie.lock"(%core) {init = 0 : i32, lockID = 1 : i32} : (index) -> index
  "aie.flow"(%memtile, %core) {source_bundle = 1 : i32, source_channel = 1 : i32, dest_bundle = 1 : i32, dest_channel = 0 : i32} : (index, index) -> ()
  // more ops
  %0 = "aie.memtile_dma"(%memtile) ({
    %1 = "aie.dma_start"()[^send, ^end] {channel_dir = 1 : i32, channel_index = 1 : i32, repeat_count = 3 : i32} : () -> i1
  ^send:
    "aie.dma_bd"(%staged) {bd_id = 24 : i32, static_offset = 0 : i32, static_len = 32 : i32, static_sizes = array<i64: 4, 8>, static_strides = array<i64: 16, 1>} : (memref<8192xbf16>) -> ()
    "aie.next_bd"()[^end] : () -> ()
  ^end:
    "aie.end"() : () -> ()
  }) : (index) -> index
  %2 = "aie.mem"(%core) ({
    %one = arith.constant 1 : i32
    %3 = "aie.dma_start"()[^receive, ^end] {channel_dir = 0 : i32, channel_index = 0 : i32} : () -> i1
  ^receive:
    "aie.use_lock"(%empty, %one) {action = 2 : i32} : (index, i32) -> ()
    "aie.dma_bd"(%slot) {static_len = 16 : i32} : (memref<1024xi32>) -> ()
    "aie.use_lock"(%full, %one) {action = 1 : i32} : (index, i32) -> ()
    "aie.next_bd"()[^receive] : () -> ()
  ^end:
    "aie.end"() : () -> ()
  }) : (index) -> index
  %4 = "aie.core"(%core) ({
    %amount = arith.constant 1 : i32
    %start = arith.constant 0 : index
    %step = arith.constant 16 : index
    %stop = arith.constant 64 : index
    scf.for %i = %start to %stop step %step {
      "aie.use_lock"(%full, %amount) {action = 2 : i32} : (index, i32) -> ()
      %words = vector.load %slot[%start] : memref<1024xi32>, vector<16xi32>
      // more code
      vector.store %words, %kept[%i] : memref<64xi32>, vector<16xi32>
      "aie.use_lock"(%empty, %amount) {action = 1 : i32} : (index, i32) -> ()
    }
    "aie.end"() : () -> ()
  }) : (index) -> index
  "aie.end"() : () -> ()
}) {device = 8 : i32} : () -> ()
