// Mistakes in upstream's syntax are reported at their own line.
// RUN: ktir-opt %s --split-input-file --verify-diagnostics

func.func @unknown_op(%p: index) {
  // expected-error @+1 {{the ktdp dialect has no op 'ktdp.barrier'}}
  ktdp.barrier
  return
}

// -----

func.func @unknown_space(%p: index) {
  %v = ktdp.construct_memory_view %p, sizes: [8], strides: [1]
  // expected-error @+1 {{expected 'HBM' or 'unspecified' or 'LX', but found 'L0'}}
    {memory_space = #ktdp.spyre_memory_space<L0>} : memref<8xf16>
  return
}

// -----

func.func @no_strides(%p: index) {
  // expected-error @+1 {{expected ',', but found ':'}}
  %v = ktdp.construct_memory_view %p, sizes: [8] : memref<8xf16>
  return
}

// -----

func.func @huge_size(%p: index) {
  // expected-error @+1 {{expected a 64-bit integer}}
  %v = ktdp.construct_memory_view %p, sizes: [99999999999999999999], strides: [1]
    {memory_space = #ktdp.memory_space<global>} : memref<8xf16>
  return
}

// -----

func.func @repeated_attribute(%p: index) {
  // expected-error @+1 {{the attribute 'a' is given twice}}
  %core = ktdp.get_compute_tile_id {a = 1, a = 2} : index
  return
}

// -----

func.func @mismatched_bracket(%p: index) {
  // expected-error @+1 {{expected '>', but found ')'}}
  %core = ktdp.get_compute_tile_id : tensor<4xf32)
  return
}

// -----

func.func @constant_for_value(%p: index) {
  // expected-error @+1 {{expected an SSA value, but found '0'}}
  %x = ktdp.load 0 : <8xindex> -> tensor<8xf16>
  return
}

// -----

func.func @word_in_subscript(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{expected an affine expression of SSA values, but found 'd0'}}
  %t = ktdp.construct_access_tile %m[d0]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i) -> (i)>}
    : memref<8xf16> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @repeated_variable(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{the variable %i is declared twice}}
  %t = ktdp.construct_indirect_access_tile intermediate_variables(%i, %i) %m[ind(%ids[%i])]
    {variables_space_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, variables_space_order = affine_map<(i) -> (i)>}
    : memref<8xf16>, memref<8xi32> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @too_few_types(%m: memref<8xf16>, %ids: memref<8xi32>) {
  // expected-error @+1 {{expected 2 types, but found 1}}
  %v = ktdp.construct_distributed_memory_view (%m, %m : memref<8xf16>) : memref<16xf16>
  return
}

// -----

func.func @undeclared_value_on_a_later_line(%m: memref<8xf16>, %p: index) {
  %t = ktdp.construct_access_tile
  // expected-error @+1 {{use of undeclared SSA value name}}
    %m[%p + %q]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i) -> (i)>}
    : memref<8xf16> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @product_of_values(%m: memref<8xf16>, %p: index) {
  // expected-error @+1 {{non-affine expression}}
  %t = ktdp.construct_access_tile %m[%p * %p]
    {access_tile_set = affine_set<(i) : (i >= 0, 7 - i >= 0)>, access_tile_order = affine_map<(i) -> (i)>}
    : memref<8xf16> -> !ktdp.access_tile<8xindex>
  return
}

// -----

func.func @op_for_type(%t: !ktdp.access_tile<8xindex>) {
  // expected-error @+1 {{did not expect 'ktdp.load' here}}
  %x = ktdp.load %t : <8xindex> -> ktdp.load %t : <8xindex> -> tensor<8xf16>
  return
}

// -----

func.func @dimensions_without_brackets(%x: tensor<4x8xf32>, %y: tensor<4xf32>) {
  // expected-error @+1 {{expected a list of integers}}
  %dimensions = linalg.reduce { arith.addf } ins(%x : tensor<4x8xf32>) outs(%y : tensor<4xf32>) dimensions = 1
  return
}

// -----

#same = affine_map<(d0) -> (d0)>

func.func @iterator_not_a_string(%x: tensor<4xf32>) {
  // expected-error @below {{expected a list of strings}}
  %copy = linalg.generic {indexing_maps = [#same], iterator_types = [1]} outs(%x : tensor<4xf32>) {
  ^bb0(%element: f32):
    linalg.yield %element : f32
  } -> tensor<4xf32>
  return
}
