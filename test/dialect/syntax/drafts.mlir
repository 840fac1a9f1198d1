// Older spellings are read, and printed in today's.
// RUN: ktir-opt %s --print-upstream | FileCheck %s

#two = affine_set<(g) : (g >= 0, 1 - g >= 0)>
#pair = affine_set<(core)[g] : (core - 2 * g >= 0, 2 * g + 1 - core >= 0)>

// CHECK-DAG: #[[EIGHT:.+]] = affine_set<(d0) : (d0 >= 0, -d0 + 7 >= 0)>
// CHECK-DAG: #[[ANY:.+]] = affine_set<(d0)[s0] : (d0 >= 0, -d0 + s0 - 1 >= 0)>
// CHECK: func.func @april_spaces_and_no_coordinate_set
// CHECK-NEXT: {coordinate_set = #[[EIGHT]], memory_space = #ktdp.memory_space<global>}
// CHECK-NEXT: #ktdp.memory_space<global>
// CHECK-NEXT: #ktdp.memory_space<ct_local>
// CHECK-NEXT: {coordinate_set = #[[ANY]], memory_space = #ktdp.memory_space<ct_local, ct_id = 7>}
func.func @april_spaces_and_no_coordinate_set(%p: index) {
  %0 = ktdp.construct_memory_view %p, sizes: [8], strides: [1]
    {memory_space = #ktdp.spyre_memory_space<HBM>} : memref<8xf16>
  %1 = ktdp.construct_memory_view %p, sizes: [8], strides: [1]
    {memory_space = #ktdp.spyre_memory_space<unspecified>} : memref<8xf16>
  %2 = ktdp.construct_memory_view %p, sizes: [8], strides: [1]
    {memory_space = #ktdp.spyre_memory_space<LX>} : memref<8xf16>
  %3 = ktdp.construct_memory_view %p, sizes: [%p], strides: [1]
    {memory_space = #ktdp.spyre_memory_space<LX, core = 7>} : memref<?xf16>
  return
}

// CHECK-LABEL: func.func @reduce_that_drops_a_unit_dim
// CHECK: -> !ktdp.tile_future<(tensor<1x8xf16>), groups =
// CHECK: %[[WHOLE:.+]] = ktdp.inter_tile_reduce{{.*}} -> tensor<1x8xf16> {
// CHECK: %[[SUM:.+]] = tensor.collapse_shape %[[WHOLE]] {{.*}} into tensor<8xf16>
// CHECK: return %[[SUM]]
func.func @reduce_that_drops_a_unit_dim(%x: tensor<1x8xf16>) -> tensor<8xf16> {
  %future = ktdp.inter_tile_produce producer_tiles_per_group = #pair
      : tensor<1x8xf16> -> !ktdp.tile_future<tensor<1x8xf16>, groups = #two> {
  ^bb0(%group: index):
    ktdp.yield_partial %x : tensor<1x8xf16>
  }
  %sum = ktdp.inter_tile_reduce(%future) consumer_tiles_per_group = #pair,
      identity(%x : tensor<1x8xf16>)
      : !ktdp.tile_future<tensor<1x8xf16>, groups = #two> -> tensor<8xf16> {
  ^bb0(%a: tensor<1x8xf16>, %b: tensor<1x8xf16>):
    %c = arith.addf %a, %b : tensor<1x8xf16>
    ktdp.yield_reduced %c : tensor<1x8xf16>
  }
  return %sum : tensor<8xf16>
}
