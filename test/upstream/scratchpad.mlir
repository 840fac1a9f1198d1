// What becomes of an LX buffer that a function stores and then loads.
// RUN: rm -rf %t && ktir-translate --to-upstream %s -o %t
// RUN: cat %t/corner.mlir %t/windows.mlir %t/shared.mlir | FileCheck %s
// RUN: cat %t/*.mlir | FileCheck %s --check-prefix=PLAIN
// PLAIN-NOT: {{ct_local|ktir\.}}

#id = affine_map<(i, j) -> (i, j)>
#box4x64 = affine_set<(i, j) : (i >= 0, -i + 3 >= 0, j >= 0, -j + 63 >= 0)>
#box32x2 = affine_set<(i, j) : (i >= 0, -i + 31 >= 0, j >= 0, -j + 1 >= 0)>
#box3x128 = affine_set<(i, j) : (i >= 0, -i + 2 >= 0, j >= 0, -j + 127 >= 0)>

module attributes {ktir.stage = "loops"} {
  func.func @main() {
    %x = ktir.buffer 512 bytes of f16 in ddr at 0
    %y = ktir.buffer 768 bytes of f16 in ddr at 512
    %a = ktir.buffer 512 bytes of f16 in lx at 0
    %b = ktir.buffer 512 bytes of f16 in lx at 0
    %c = ktir.buffer 512 bytes of f16 in lx at 0
    ktir.launch @corner(%x, %a, %y) kernel 0
    ktir.launch @windows(%x, %b, %y) kernel 0
    ktir.launch @shared(%x, %c, %y) kernel 0
    ktir.launch @shared(%x, %c, %y) kernel 0
    return
  }

  // The load transposes a corner of what was stored, which a value can do as well.
  // CHECK-LABEL: func.func @corner(%ddr0: index, %ddr2: index)
  // CHECK: %[[LOADED:.+]] = ktdp.load
  // CHECK: %[[IN:.+]] = linalg.generic {{.*}} ins(%[[LOADED]] :
  // CHECK: %[[PART:.+]] = tensor.extract_slice %[[IN]][0, 0] [2, 32] [1, 1]
  // CHECK: %[[OUT:.+]] = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d1, d0)>, {{.*}} ins(%[[PART]] :
  // CHECK: ktdp.store %[[OUT]]
  func.func @corner(%x: index, %kept: index, %y: index) attributes {grid = [1]} {
    %c0 = arith.constant 0 : index
    %x_view = ktdp.construct_memory_view %x, sizes: [4, 64], strides: [64, 1]
      {memory_space = #ktdp.memory_space<global>} : memref<4x64xf16>
    %x_at = ktdp.construct_access_tile %x_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box4x64}
      : memref<4x64xf16> -> !ktdp.access_tile<4x64xindex>
    %in = ktdp.load %x_at : <4x64xindex> -> tensor<4x64xf16>
    %put_view = ktdp.construct_memory_view %kept, sizes: [4, 64], strides: [64, 1]
      {memory_space = #ktdp.memory_space<ct_local>} : memref<4x64xf16>
    %put_at = ktdp.construct_access_tile %put_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box4x64}
      : memref<4x64xf16> -> !ktdp.access_tile<4x64xindex>
    ktdp.store %in, %put_at {ktir.opfunc = "identity"} : tensor<4x64xf16>, <4x64xindex>
    %get_view = ktdp.construct_memory_view %kept, sizes: [32, 2], strides: [1, 64]
      {memory_space = #ktdp.memory_space<ct_local>} : memref<32x2xf16>
    %get_at = ktdp.construct_access_tile %get_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box32x2}
      : memref<32x2xf16> -> !ktdp.access_tile<32x2xindex>
    %out = ktdp.load %get_at : <32x2xindex> -> tensor<32x2xf16>
    %y_view = ktdp.construct_memory_view %y, sizes: [32, 2], strides: [2, 1]
      {memory_space = #ktdp.memory_space<global>} : memref<32x2xf16>
    %y_at = ktdp.construct_access_tile %y_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box32x2}
      : memref<32x2xf16> -> !ktdp.access_tile<32x2xindex>
    ktdp.store %out, %y_at : tensor<32x2xf16>, <32x2xindex>
    return
  }

  // Windows overlap, so the buffer stays, with a row for each core.
  // CHECK-LABEL: func.func @windows(%ddr0: index, %lx1: index, %ddr2: index)
  // CHECK: ktdp.construct_memory_view %lx1, sizes: [1, 4, 64], strides: [256, 64, 1]
  // CHECK: ktdp.construct_memory_view %lx1, sizes: [1, 3, 128], strides: [256, 64, 1]
  func.func @windows(%x: index, %kept: index, %y: index) attributes {grid = [1]} {
    %c0 = arith.constant 0 : index
    %x_view = ktdp.construct_memory_view %x, sizes: [4, 64], strides: [64, 1]
      {memory_space = #ktdp.memory_space<global>} : memref<4x64xf16>
    %x_at = ktdp.construct_access_tile %x_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box4x64}
      : memref<4x64xf16> -> !ktdp.access_tile<4x64xindex>
    %in = ktdp.load %x_at : <4x64xindex> -> tensor<4x64xf16>
    %put_view = ktdp.construct_memory_view %kept, sizes: [4, 64], strides: [64, 1]
      {memory_space = #ktdp.memory_space<ct_local>} : memref<4x64xf16>
    %put_at = ktdp.construct_access_tile %put_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box4x64}
      : memref<4x64xf16> -> !ktdp.access_tile<4x64xindex>
    ktdp.store %in, %put_at {ktir.opfunc = "identity"} : tensor<4x64xf16>, <4x64xindex>
    %get_view = ktdp.construct_memory_view %kept, sizes: [3, 128], strides: [64, 1]
      {memory_space = #ktdp.memory_space<ct_local>} : memref<3x128xf16>
    %get_at = ktdp.construct_access_tile %get_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box3x128}
      : memref<3x128xf16> -> !ktdp.access_tile<3x128xindex>
    %out = ktdp.load %get_at : <3x128xindex> -> tensor<3x128xf16>
    %y_view = ktdp.construct_memory_view %y, sizes: [3, 128], strides: [128, 1]
      {memory_space = #ktdp.memory_space<global>} : memref<3x128xf16>
    %y_at = ktdp.construct_access_tile %y_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box3x128}
      : memref<3x128xf16> -> !ktdp.access_tile<3x128xindex>
    ktdp.store %out, %y_at : tensor<3x128xf16>, <3x128xindex>
    return
  }

  // Another launch sees the buffer.
  // CHECK-LABEL: func.func @shared(%ddr0: index, %lx1: index, %ddr2: index)
  func.func @shared(%x: index, %kept: index, %y: index) attributes {grid = [1]} {
    %c0 = arith.constant 0 : index
    %x_view = ktdp.construct_memory_view %x, sizes: [4, 64], strides: [64, 1]
      {memory_space = #ktdp.memory_space<global>} : memref<4x64xf16>
    %x_at = ktdp.construct_access_tile %x_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box4x64}
      : memref<4x64xf16> -> !ktdp.access_tile<4x64xindex>
    %in = ktdp.load %x_at : <4x64xindex> -> tensor<4x64xf16>
    %put_view = ktdp.construct_memory_view %kept, sizes: [4, 64], strides: [64, 1]
      {memory_space = #ktdp.memory_space<ct_local>} : memref<4x64xf16>
    %put_at = ktdp.construct_access_tile %put_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box4x64}
      : memref<4x64xf16> -> !ktdp.access_tile<4x64xindex>
    ktdp.store %in, %put_at {ktir.opfunc = "identity"} : tensor<4x64xf16>, <4x64xindex>
    %get_view = ktdp.construct_memory_view %kept, sizes: [4, 64], strides: [64, 1]
      {memory_space = #ktdp.memory_space<ct_local>} : memref<4x64xf16>
    %get_at = ktdp.construct_access_tile %get_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box4x64}
      : memref<4x64xf16> -> !ktdp.access_tile<4x64xindex>
    %out = ktdp.load %get_at : <4x64xindex> -> tensor<4x64xf16>
    %y_view = ktdp.construct_memory_view %y, sizes: [4, 64], strides: [64, 1]
      {memory_space = #ktdp.memory_space<global>} : memref<4x64xf16>
    %y_at = ktdp.construct_access_tile %y_view[%c0, %c0]
      {access_tile_order = #id, access_tile_set = #box4x64}
      : memref<4x64xf16> -> !ktdp.access_tile<4x64xindex>
    ktdp.store %out, %y_at : tensor<4x64xf16>, <4x64xindex>
    return
  }
}
