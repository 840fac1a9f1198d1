// Printed text is read and printed again, and all three forms give one module.
// RUN: ktir-opt %s --print-upstream | ktir-opt --print-upstream | FileCheck %s
// RUN: ktir-opt %s --mlir-print-op-generic > %t.generic
// RUN: ktir-opt %s --print-upstream | ktir-opt --mlir-print-op-generic | diff %t.generic -
// RUN: ktir-opt %t.generic | ktir-opt --mlir-print-op-generic | diff %t.generic -

#id = affine_map<(i, j) -> (i, j)>
#rows = affine_set<(i, j)[n] : (i >= 0, n - i - 1 >= 0, j >= 0, 63 - j >= 0)>
#box = affine_set<(i, j) : (i >= 0, 3 - i >= 0, j >= 0, 63 - j >= 0)>
#line = affine_set<(i) : (i >= 0, 15 - i >= 0)>
#two = affine_set<(g) : (g >= 0, 1 - g >= 0)>
#pair = affine_set<(core)[g] : (core - 2 * g >= 0, 2 * g + 1 - core >= 0)>
#neighbour = affine_set<(p)[c, g] : (p + c - 4 * g - 1 == 0)>

// CHECK-LABEL: func.func @views(%low: index, %high: index, %n: index)
// CHECK: %[[LOW:.+]] = ktdp.construct_memory_view %low, sizes: [%n, 64], strides: [64, 1]
// CHECK-SAME: memory_space = #ktdp.memory_space<global>} : memref<?x64xf16>
// CHECK: %[[HIGH:.+]] = ktdp.construct_memory_view %high, sizes: [4, 64], strides: [%n, 1]
// CHECK-SAME: memory_space = #ktdp.memory_space<ct_local, ct_id = 3>, note = "// %7 ktdp.load"}
// CHECK: ktdp.construct_distributed_memory_view (%[[LOW]], %[[HIGH]] : memref<?x64xf16>, memref<4x64xf16>) : memref<?x64xf16>
func.func @views(%low: index, %high: index, %n: index) {
  %a = ktdp.construct_memory_view %low, sizes: [%n, 64], strides: [64, 1]
    {coordinate_set = #rows, memory_space = #ktdp.memory_space<global>} : memref<?x64xf16>
  %b = ktdp.construct_memory_view %high, sizes: [4, 64], strides: [%n, 1]
    {coordinate_set = #box, memory_space = #ktdp.memory_space<ct_local, ct_id = 3>,
     note = "// %7 ktdp.load"} : memref<4x64xf16>
  %both = ktdp.construct_distributed_memory_view (%a, %b : memref<?x64xf16>, memref<4x64xf16>)
    : memref<?x64xf16>
  return
}

// CHECK-LABEL: func.func @tiles
// CHECK: %[[I:[a-z0-9_]+]], %[[J:[a-z0-9_]+]] = ktdp.get_compute_tile_id : index, index
// CHECK: %[[FROM:.+]] = ktdp.construct_access_tile %m[%[[I]] * 4 + %[[J]], 0] symbols(%n)
// CHECK-SAME: -> !ktdp.access_tile<?x64xindex>
// CHECK: %[[DATA:.+]] = ktdp.load %[[FROM]] : !ktdp.access_tile<?x64xindex> -> tensor<?x64xf16>
// CHECK: %[[TO:.+]] = ktdp.construct_access_tile %m[%n, %n] symbols(%n)
// CHECK: ktdp.store %[[DATA]], %[[TO]] : tensor<?x64xf16>, !ktdp.access_tile<?x64xindex>
func.func @tiles(%m: memref<40x64xf16>, %n: index) attributes {grid = [2, 4]} {
  %core:2 = ktdp.get_compute_tile_id : index, index
  %from = ktdp.construct_access_tile %m[%core#0 * 4 + %core#1, 0] symbols(%n)
    {access_tile_order = #id, access_tile_set = #rows}
    : memref<40x64xf16> -> !ktdp.access_tile<?x64xindex>
  %data = ktdp.load %from : <?x64xindex> -> tensor<?x64xf16>
  %to = ktdp.construct_access_tile %m[%n, %n] symbols(%n)
    {access_tile_order = #id, access_tile_set = #rows}
    : memref<40x64xf16> -> !ktdp.access_tile<?x64xindex>
  ktdp.store %data, %to : tensor<?x64xf16>, <?x64xindex>
  return
}

// CHECK-LABEL: func.func @rank_zero_and_split_order
// CHECK: ktdp.construct_access_tile %scalar[] {{.*}} -> !ktdp.access_tile<index>
// CHECK: access_tile_order = affine_map<(d0) -> (d0 floordiv 4, d0 mod 4)>
func.func @rank_zero_and_split_order(%scalar: memref<f32>, %flat: tensor<16xf32>) {
  %one = ktdp.construct_access_tile %scalar[]
    {access_tile_order = affine_map<() -> ()>, access_tile_set = affine_set<() : (0 == 0)>}
    : memref<f32> -> !ktdp.access_tile<index>
  %square = ktdp.construct_access_tile %flat[0]
    {access_tile_order = affine_map<(i) -> (i floordiv 4, i mod 4)>, access_tile_set = #line}
    : tensor<16xf32> -> !ktdp.access_tile<4x4xindex>
  return
}

// The variables' new names keep clear of the argument %i0.
// CHECK-LABEL: func.func @gather
// CHECK: intermediate_variables(%i0_1, %i1) %m[ind(%rows[%i0 + %i0_1]), ind(%columns[%i0_1, %i1 mod 8])]
// CHECK-SAME: : memref<40x64xf16>, memref<16xi32>, memref<4x8xi64> -> !ktdp.access_tile<4x64xindex>
// CHECK: intermediate_variables(%i0_1, %i1) %m[(%i0_1), (%i1 floordiv 2)]
func.func @gather(%m: memref<40x64xf16>, %rows: memref<16xi32>, %columns: memref<4x8xi64>, %i0: index) {
  %0 = ktdp.construct_indirect_access_tile intermediate_variables(%r, %c)
    %m[ind(%rows[%i0 + %r]), ind(%columns[%r, %c mod 8])]
    {variables_space_order = #id, variables_space_set = #box}
    : memref<40x64xf16>, memref<16xi32>, memref<4x8xi64> -> !ktdp.access_tile<4x64xindex>
  %1 = ktdp.construct_indirect_access_tile intermediate_variables(%r, %c) %m[(%r), (%c floordiv 2)]
    {variables_space_order = #id, variables_space_set = #box}
    : memref<40x64xf16> -> !ktdp.access_tile<4x64xindex>
  return
}

// CHECK-LABEL: func.func @runtime_args
// CHECK-SAME: (%n: !ktdp.runtime_arg<index, granularity=4, upperbound=64>, %x: !ktdp.runtime_arg<f32>)
// CHECK: ktdp.runtime_arg_extract upperbound from %n : !ktdp.runtime_arg<index, granularity=4, upperbound=64> -> index
// CHECK: ktdp.runtime_arg_extract value from %x : !ktdp.runtime_arg<f32> -> f32
func.func @runtime_args(%n: !ktdp.runtime_arg<index, upperbound = 64, granularity = 4>,
                        %x: !ktdp.runtime_arg<f32>) {
  %most = ktdp.runtime_arg_extract upperbound from %n
    : !ktdp.runtime_arg<index, granularity=4, upperbound=64> -> index
  %value = ktdp.runtime_arg_extract value from %x : !ktdp.runtime_arg<f32> -> f32
  return
}

// CHECK-LABEL: func.func @reduce_two_partials
// CHECK: %[[FUTURE:.+]] = ktdp.inter_tile_produce producer_tiles_per_group = #[[PAIR:[a-z0-9]+]]
// CHECK-SAME: -> !ktdp.tile_future<(tensor<4xf32>, tensor<2xi32>), groups = #{{.+}}> {
// CHECK: ktdp.yield_partial %x, %y : tensor<4xf32>, tensor<2xi32>
// CHECK: ktdp.inter_tile_reduce(%[[FUTURE]]) consumer_tiles_per_group = #[[PAIR]], identity(%x, %y : tensor<4xf32>, tensor<2xi32>)
// CHECK-SAME: -> tensor<4xf32>, tensor<2xi32> {
// CHECK: ktdp.yield_reduced
func.func @reduce_two_partials(%x: tensor<4xf32>, %y: tensor<2xi32>) attributes {grid = [4]} {
  %future = ktdp.inter_tile_produce producer_tiles_per_group = #pair
      -> !ktdp.tile_future<(tensor<4xf32>, tensor<2xi32>), groups = #two> {
  ^bb0(%group: index):
    ktdp.yield_partial %x, %y : tensor<4xf32>, tensor<2xi32>
  }
  %sum, %count = ktdp.inter_tile_reduce(%future) consumer_tiles_per_group = #pair,
      identity(%x, %y : tensor<4xf32>, tensor<2xi32>)
      : <(tensor<4xf32>, tensor<2xi32>), groups = #two> -> tensor<4xf32>, tensor<2xi32> {
  ^bb0(%a: tensor<4xf32>, %i: tensor<2xi32>, %b: tensor<4xf32>, %j: tensor<2xi32>):
    %c = arith.addf %a, %b : tensor<4xf32>
    %k = arith.addi %i, %j : tensor<2xi32>
    ktdp.yield_reduced %c, %k : tensor<4xf32>, tensor<2xi32>
  }
  return
}

// CHECK-LABEL: func.func @swap_with_neighbour
// CHECK: ktdp.inter_tile_consume(%{{.+}}) consumer_tiles_per_group = #{{.+}}, producer_dependency_per_consumer = #{{.+}} -> tensor<4xf32>
func.func @swap_with_neighbour(%x: tensor<4xf32>) attributes {grid = [4]} {
  %future = ktdp.inter_tile_produce producer_tiles_per_group = #pair
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g >= 0, 1 - g >= 0)>> {
  ^bb0(%group: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  %theirs = ktdp.inter_tile_consume(%future) consumer_tiles_per_group = #pair,
    producer_dependency_per_consumer = #neighbour : <(tensor<4xf32>), groups = #two> -> tensor<4xf32>
  return
}
