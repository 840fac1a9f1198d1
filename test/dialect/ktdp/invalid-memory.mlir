// What the verifiers refuse in views, tiles, loads, stores and run-time arguments.
// RUN: ktir-opt %s --split-input-file --verify-diagnostics

func.func @no_coordinates() {
  // expected-error @+1 {{expects at least one result}}
  "ktdp.get_compute_tile_id"() : () -> ()
  return
}

// -----

func.func @too_few_sizes(%p: index) {
  // expected-error @+1 {{expects 2 sizes for memref<8x8xf16>, but has 1}}
  %v = ktdp.construct_memory_view %p, sizes: [8], strides: [1]
    {memory_space = #ktdp.memory_space<global>} : memref<8x8xf16>
  return
}

// -----

func.func @too_many_strides(%p: index) {
  // expected-error @+1 {{expects 1 strides for memref<8xf16>, but has 2}}
  %v = ktdp.construct_memory_view %p, sizes: [8], strides: [8, 1]
    {memory_space = #ktdp.memory_space<global>} : memref<8xf16>
  return
}

// -----

func.func @size_differs_from_type(%p: index) {
  // expected-error @+1 {{has size 4 for dim 0 of memref<8xf16>}}
  %v = ktdp.construct_memory_view %p, sizes: [4], strides: [1]
    {memory_space = #ktdp.memory_space<global>} : memref<8xf16>
  return
}

// -----

func.func @negative_size(%p: index) {
  // expected-error @+1 {{has size -4 for dim 0}}
  %v = ktdp.construct_memory_view %p, sizes: [-4], strides: [1]
    {memory_space = #ktdp.memory_space<global>} : memref<?xf16>
  return
}

// -----

func.func @sizes_in_a_list(%p: index) {
  // expected-error @+1 {{expects static_sizes to be an array<i64>, but has [8]}}
  %v = "ktdp.construct_memory_view"(%p) {static_sizes = [8], static_strides = array<i64: 1>,
    coordinate_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, memory_space = #ktdp.memory_space<"global", -1>,
    operandSegmentSizes = array<i32: 1, 0, 0>} : (index) -> memref<8xf16>
  return
}

// -----

func.func @dynamic_size_without_operand(%p: index) {
  // expected-error @+1 {{expects 1 operands for dynamic sizes, but has 0}}
  %v = "ktdp.construct_memory_view"(%p) {static_sizes = array<i64: -9223372036854775808>, static_strides = array<i64: 1>,
    coordinate_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, memory_space = #ktdp.memory_space<"global", -1>,
    operandSegmentSizes = array<i32: 1, 0, 0>} : (index) -> memref<8xf16>
  return
}

// -----

func.func @map_for_set(%p: index) {
  // expected-error @+1 {{expects an integer set for coordinate_set}}
  %v = ktdp.construct_memory_view %p, sizes: [8], strides: [1]
    {coordinate_set = affine_map<(i) -> (i)>, memory_space = #ktdp.memory_space<global>} : memref<8xf16>
  return
}

// -----

func.func @no_memory_space(%p: index) {
  // expected-error @+1 {{attribute "memory_space" is expected but not provided}}
  %v = ktdp.construct_memory_view %p, sizes: [8], strides: [1]
    {} : memref<8xf16>
  return
}

// -----

func.func @unknown_space(%p: index) {
  // expected-error @+1 {{has an unknown memory space 'l0' with ct_id -1}}
  %v = "ktdp.construct_memory_view"(%p) {static_sizes = array<i64: 8>, static_strides = array<i64: 1>,
    coordinate_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, memory_space = #ktdp.memory_space<"l0", -1>,
    operandSegmentSizes = array<i32: 1, 0, 0>} : (index) -> memref<8xf16>
  return
}

// -----

func.func @global_on_a_core(%p: index) {
  // expected-error @+1 {{has a ct_id on global memory}}
  %v = ktdp.construct_memory_view %p, sizes: [8], strides: [1]
    {memory_space = #ktdp.memory_space<global, ct_id = 1>} : memref<8xf16>
  return
}

// -----

func.func @join_nothing() {
  // expected-error @+1 {{expects at least one view}}
  %v = "ktdp.construct_distributed_memory_view"() : () -> memref<8xf16>
  return
}

// -----

func.func @join_two_element_types(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{expects the rank and element type of memref<16xf16>, but has memref<8xi32>}}
  %v = ktdp.construct_distributed_memory_view (%m, %ids : memref<8xf16>, memref<8xi32>) : memref<16xf16>
  return
}

// -----

func.func @join_a_tensor(%x: tensor<8xf16>) {
  // expected-error @+1 {{expects builtin.memref for views, but has tensor<8xf16>}}
  %v = ktdp.construct_distributed_memory_view (%x : tensor<8xf16>) : memref<8xf16>
  return
}

// -----

func.func @scalar_base(%p: index) {
  // expected-error @+1 {{expects a base that is a ranked memref or tensor, but has index}}
  %t = ktdp.construct_access_tile %p[%p]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i) -> (i)>}
    : index -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @too_many_subscripts(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expects 1 subscripts for memref<8xf16>, but has 2}}
  %t = ktdp.construct_access_tile %m[%p, 0]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i) -> (i)>}
    : memref<8xf16> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @base_map_lacks_an_operand(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expects 2 operands for base_map, but has 1}}
  %t = ktdp.construct_access_tile %m[%p]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i) -> (i)>,
     base_map = affine_map<(i, j) -> (i + j)>}
    : memref<8xf16> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @set_of_another_rank(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expects 1 dims in access_tile_set, but has 2}}
  %t = ktdp.construct_access_tile %m[%p]
    {access_tile_set = affine_set<(i, j) : (i >= 0, j >= 0)>, access_tile_order = affine_map<(i) -> (i)>}
    : memref<8xf16> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @missing_symbol(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expects 1 symbols for access_tile_set, but has 0}}
  %t = ktdp.construct_access_tile %m[%p]
    {access_tile_set = affine_set<(i)[n] : (i >= 0, n - i >= 0)>, access_tile_order = affine_map<(i) -> (i)>}
    : memref<8xf16> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @set_for_map(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expects an affine map without symbols for access_tile_order}}
  %t = ktdp.construct_access_tile %m[%p]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_set<(i) : (i >= 0, 7 - i >= 0)>}
    : memref<8xf16> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @order_of_another_rank(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expects 1 dims in access_tile_order, but has 2}}
  %t = ktdp.construct_access_tile %m[%p]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i, j) -> (i, j)>}
    : memref<8xf16> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @order_not_square(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expects 1 results in access_tile_order, but has 2}}
  %t = ktdp.construct_access_tile %m[%p]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i) -> (i, 0)>}
    : memref<8xf16> -> !ktdp.access_tile<8x1xindex>
  return
}

// -----

func.func @tile_of_another_rank(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expects 1 dims in the tile, but has 2}}
  %t = ktdp.construct_access_tile %m[%p]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i) -> (i)>}
    : memref<8xf16> -> !ktdp.access_tile<8x1xindex>
  return
}

// -----

func.func @tile_of_floats(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expects a tile of index, but has one of f16}}
  %t = ktdp.construct_access_tile %m[%p]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i) -> (i)>}
    : memref<8xf16> -> !ktdp.access_tile<8xf16>
  return
}

// -----

func.func @unranked_tile(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expects a tile with a shape, but has tensor<*xindex>}}
  %t = ktdp.construct_access_tile %m[%p]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i) -> (i)>}
    : memref<8xf16> -> !ktdp.access_tile<*xindex>
  return
}

// -----

func.func @too_many_indirect_subscripts(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{expects 1 subscripts for memref<8xf16>, but has 2}}
  %t = ktdp.construct_indirect_access_tile intermediate_variables(%i) %m[ind(%ids[%i]), (%i)]
    {variables_space_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, variables_space_order = affine_map<(i) -> (i)>}
    : memref<8xf16>, memref<8xi32> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @index_view_of_another_rank(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{expects 1 subscripts for memref<8xi32>, but has 2}}
  %t = ktdp.construct_indirect_access_tile intermediate_variables(%i) %m[ind(%ids[%i, 0])]
    {variables_space_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, variables_space_order = affine_map<(i) -> (i)>}
    : memref<8xf16>, memref<8xi32> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @index_view_of_floats(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{expects an index view of integers, but has memref<8xf16>}}
  %t = ktdp.construct_indirect_access_tile intermediate_variables(%i) %m[ind(%m[%i])]
    {variables_space_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, variables_space_order = affine_map<(i) -> (i)>}
    : memref<8xf16>, memref<8xf16> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @too_many_variables(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{expects 1 intermediate variables, but has 2}}
  %t = ktdp.construct_indirect_access_tile intermediate_variables(%i, %j) %m[ind(%ids[%i])]
    {variables_space_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, variables_space_order = affine_map<(i) -> (i)>}
    : memref<8xf16>, memref<8xi32> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @no_subscript_map(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{expects 1 per_dim_subscript_maps, but has 0}}
  %t = "ktdp.construct_indirect_access_tile"(%m) {operandSegmentSizes = array<i32: 1, 0, 0, 0>,
    per_dim_subscript_kinds = [false], per_dim_subscript_maps = [],
    variables_space_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, variables_space_order = affine_map<(i) -> (i)>}
    : (memref<8xf16>) -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @number_for_kind(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{expects booleans in per_dim_subscript_kinds, but has [2]}}
  %t = "ktdp.construct_indirect_access_tile"(%m) {operandSegmentSizes = array<i32: 1, 0, 0, 0>,
    per_dim_subscript_kinds = [2], per_dim_subscript_maps = [affine_map<(i) -> (i)>],
    variables_space_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, variables_space_order = affine_map<(i) -> (i)>}
    : (memref<8xf16>) -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @no_index_view(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{expects 1 index views, but has 0}}
  %t = "ktdp.construct_indirect_access_tile"(%m) {operandSegmentSizes = array<i32: 1, 0, 0, 0>,
    per_dim_subscript_kinds = [true], per_dim_subscript_maps = [affine_map<(i) -> (i)>],
    variables_space_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, variables_space_order = affine_map<(i) -> (i)>}
    : (memref<8xf16>) -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @direct_subscript_with_two_results(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{expects 1 result in direct subscript 0, but has 2}}
  %t = "ktdp.construct_indirect_access_tile"(%m) {operandSegmentSizes = array<i32: 1, 0, 0, 0>,
    per_dim_subscript_kinds = [false], per_dim_subscript_maps = [affine_map<(i) -> (i, i)>],
    variables_space_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, variables_space_order = affine_map<(i) -> (i)>}
    : (memref<8xf16>) -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @wrong_segments(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{has 1 operands, which do not split into base, indirect_memrefs}}
  %t = "ktdp.construct_indirect_access_tile"(%m) {operandSegmentSizes = array<i32: 1, 1, 0, 0>,
    per_dim_subscript_kinds = [false], per_dim_subscript_maps = [affine_map<(i) -> (i)>],
    variables_space_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, variables_space_order = affine_map<(i) -> (i)>}
    : (memref<8xf16>) -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @load_another_shape(%t: !ktdp.access_tile<8xindex>) {
  // expected-error @+1 {{expects a tensor of the tile's shape [8], but has tensor<4xf16>}}
  %x = ktdp.load %t : <8xindex> -> tensor<4xf16>
  return
}

// -----

func.func @store_another_shape(%x: tensor<4xf16>, %t: !ktdp.access_tile<?xindex>) {
  // expected-error @+1 {{expects a tensor of the tile's shape [?], but has tensor<4xf16>}}
  ktdp.store %x, %t : tensor<4xf16>, <?xindex>
  return
}

// -----

func.func @load_nothing() {
  // expected-error @+1 {{expects exactly 1 operands, but got 0}}
  %x = "ktdp.load"() : () -> tensor<4xf16>
  return
}

// -----

func.func @runtime_tensor(%a: !ktdp.runtime_arg<tensor<4xf16>>) {
  // expected-error @+1 {{expects a run-time argument that is a scalar, but has tensor<4xf16>}}
  %v = ktdp.runtime_arg_extract value from %a : !ktdp.runtime_arg<tensor<4xf16>> -> index
  return
}

// -----

func.func @zero_hint(%a: !ktdp.runtime_arg<index, 0, -1>) {
  // expected-error @+1 {{expects hints that are positive, but has [0, -1]}}
  %v = ktdp.runtime_arg_extract value from %a : !ktdp.runtime_arg<index, 0, -1> -> index
  return
}

// -----

func.func @absent_hint(%a: !ktdp.runtime_arg<index, granularity=4>) {
  // expected-error @+1 {{extracts 'upperbound', which the argument's type does not give}}
  %v = ktdp.runtime_arg_extract upperbound from %a : !ktdp.runtime_arg<index, granularity=4> -> index
  return
}

// -----

func.func @extract_another_type(%a: !ktdp.runtime_arg<f32>) {
  // expected-error @+1 {{expects a result of type f32, but has index}}
  %v = ktdp.runtime_arg_extract value from %a : !ktdp.runtime_arg<f32> -> index
  return
}
