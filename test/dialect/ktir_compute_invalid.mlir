// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// What `ktir.compute` refuses at every stage.

func.func @unknown_opfunc(%x: tensor<4xf16>) {
  // expected-error @below {{has an unknown OpFunc 'cosine'}}
  %0 = ktir.compute cosine(%x[i]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @sizes_not_integers(%x: tensor<4xf16>) {
  // expected-error @below {{expects sizes to be a list of integers}}
  %0 = "ktir.compute"(%x) {
    opfunc = "abs", sizes = [4.0], operandSegmentSizes = array<i32: 1, 0, 0>,
    maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>]
  } : (tensor<4xf16>) -> tensor<4xf16>
  return
}

// -----

func.func @reduced_not_a_list(%x: tensor<4xf16>) {
  // expected-error @below {{expects reduced to be a list of integers}}
  %0 = "ktir.compute"(%x) {
    opfunc = "abs", sizes = [4], operandSegmentSizes = array<i32: 1, 0, 0>,
    reduced = ["d0"],
    maps = [affine_map<(d0) -> (d0)>,
            affine_map<(d0) -> (d0)>]
  } : (tensor<4xf16>) -> tensor<4xf16>
  return
}

// -----

func.func @missing_map(%x: tensor<4xf16>) {
  // expected-error @below {{expects 2 maps, but has 1}}
  %0 = "ktir.compute"(%x) {
    opfunc = "abs", sizes = [4], operandSegmentSizes = array<i32: 1, 0, 0>,
    maps = [affine_map<(d0) -> (d0)>]
  } : (tensor<4xf16>) -> tensor<4xf16>
  return
}

// -----

func.func @missing_constant(%x: tensor<4xf16>) {
  // expected-error @below {{expects the float constants ['clipMin', 'clipMax'] for clip}}
  %0 = ktir.compute clip(%x[i], clipMin = 0.0) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @integer_mask(%x: tensor<4xf16>) {
  // expected-error @below {{expects mask to be of kind float}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) {mask = 0} : tensor<4xf16>
  return
}

// -----

func.func @map_of_other_loops(%x: tensor<4xf16>) {
  // expected-error @below {{expects an affine map of 1 loops}}
  %0 = "ktir.compute"(%x) {
    opfunc = "abs", sizes = [4], operandSegmentSizes = array<i32: 1, 0, 0>,
    maps = [affine_map<(d0, d1) -> (d0)>, affine_map<(d0) -> (d0)>]
  } : (tensor<4xf16>) -> tensor<4xf16>
  return
}

// -----

func.func @subscript_divides(%x: tensor<4xf16>) {
  // expected-error @below {{expects a sum of loops with positive steps, or s0, but found d0 floordiv 2}}
  %0 = ktir.compute abs(%x[i floordiv 2]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @subscript_runs_backwards(%x: tensor<4xf16>) {
  // expected-error @below {{expects a sum of loops with positive steps, or s0, but found -d0 + 3}}
  %0 = ktir.compute abs(%x[-i + 3]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @destination_of_other_type(%x: tensor<4xf16>, %into: tensor<8xf16>) {
  // expected-error @below {{writes into tensor<8xf16> but gives tensor<4xf16>}}
  %0 = ktir.compute identity(%x[i]) into %into[i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @missing_input(%x: tensor<4xf16>) {
  // expected-error @below {{expects 2 inputs for add, but has 1}}
  %0 = ktir.compute add(%x[i]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @seven_loops(%x: tensor<4xf16>) {
  // expected-error @below {{expects at most 6 loops of positive size}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4, j: 1, k: 1, l: 1, m: 1, n: 1, p: 1) : tensor<4xf16>
  return
}

// -----

func.func @empty_loop(%x: tensor<4xf16>) {
  // expected-error @below {{expects at most 6 loops of positive size, but has [0]}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 0) : tensor<4xf16>
  return
}

// -----

func.func @partial_result(%x: tensor<4xf16>) {
  // expected-error @below {{writes only part of its result, so it needs a tensor to write into}}
  %0 = ktir.compute identity(%x[i]) -> [i] for (i: 4) : tensor<8xf16>
  return
}

// -----

func.func @destination_on_arithmetic(%x: tensor<4xf16>, %into: tensor<4xf16>) {
  // expected-error @below {{has a result view, a destination or a mask before it has a layout}}
  %0 = ktir.compute abs(%x[i]) into %into[i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @loop_neither_reduced_nor_written(%x: tensor<4x8xf16>) {
  // expected-error @below {{expects each loop to be either reduced or in the result's map}}
  %0 = ktir.compute abs(%x[i, j]) -> [i] for (i: 4, j: 8) : tensor<4xf16>
  return
}

// -----

func.func @symbol_without_index(%x: tensor<4xf16>) {
  // expected-error @below {{expects one s0 with an index operand, and only on identity or a widening gather}}
  %0 = "ktir.compute"(%x) {
    opfunc = "identity", sizes = [4], operandSegmentSizes = array<i32: 1, 0, 0>,
    maps = [affine_map<(d0)[s0] -> (s0)>,
            affine_map<(d0) -> (d0)>]
  } : (tensor<4xf16>) -> tensor<4xf16>
  return
}

// -----

func.func @gather_on_arithmetic(%x: tensor<4xf16>, %rows: tensor<4xi32>) {
  // expected-error @below {{expects one s0 with an index operand, and only on identity or a widening gather}}
  %0 = ktir.compute abs(%x[%rows[i]]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @index_of_itself(%x: tensor<4xf16>, %rows: tensor<4xi32>) {
  // expected-error @below {{cannot look its index operand up by itself}}
  %0 = "ktir.compute"(%x, %rows) {
    opfunc = "identity", sizes = [4], operandSegmentSizes = array<i32: 1, 1, 0>,
    maps = [affine_map<(d0) -> (d0)>, affine_map<(d0)[s0] -> (s0)>, affine_map<(d0) -> (d0)>]
  } : (tensor<4xf16>, tensor<4xi32>) -> tensor<4xf16>
  return
}

// -----

func.func @sum_of_nothing(%x: tensor<4xf16>) {
  // expected-error @below {{has 0 reduced loops and 0 windows, which sum cannot}}
  %0 = ktir.compute sum(%x[i]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @reduced_loop_unread(%x: tensor<4xf16>) {
  // expected-error @below {{expects every input to vary along the reduced loops}}
  %0 = ktir.compute sum(%x[i]) -> [i] for (i: 4, reduce j: 8) : tensor<4xf16>
  return
}

// -----

func.func @two_n_loops(%x: tensor<4xf16>, %y: tensor<4x2x3xf16>) {
  // expected-error @below {{expects at most 2 batch, 2 M and 1 N loops, but has 0, 0 and 2}}
  %0 = ktir.compute batchmatmul(%x[k], %y[k, i, j]) -> [i, j] for (i: 2, j: 3, reduce k: 4) : tensor<2x3xf16>
  return
}

// -----

func.func @broadcast_in_reduction(%x: tensor<8xf16>) {
  // expected-error @below {{cannot broadcast the first input of sum}}
  %0 = ktir.compute sum(%x[j]) -> [i] for (i: 4, reduce j: 8) : tensor<4xf16>
  return
}

// -----

func.func @float_index(%x: tensor<4xf16>, %rows: tensor<4xf32>) {
  // expected-error @below {{expects an index operand of i32, not f32}}
  %0 = ktir.compute identity(%x[%rows[i]]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @no_float32_form(%x: tensor<4xf32>) {
  // expected-error @below {{has no form of tanh from [f32] to f32}}
  %0 = ktir.compute tanh(%x[i]) -> [i] for (i: 4) : tensor<4xf32>
  return
}

// -----

func.func @mixed_widths(%x: tensor<4xf16>, %y: tensor<4xf32>) {
  // expected-error @below {{has no form of add from [f16, f32] to f16}}
  %0 = ktir.compute add(%x[i], %y[i]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @integer_arithmetic(%x: tensor<4xi32>) {
  // expected-error @below {{has no form of abs from [i32] to i32}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) : tensor<4xi32>
  return
}

// -----

func.func @conversion_backwards(%x: tensor<4xf32>) {
  // expected-error @below {{has no form of dl16tofp32 from [f32] to f16}}
  %0 = ktir.compute dl16tofp32(%x[i]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @map_of_other_rank(%x: tensor<4x8xf16>) {
  // expected-error @below {{has a map with 1 results for a tensor of rank 2}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @diagonal(%x: tensor<4x4xf16>) {
  // expected-error @below {{uses one loop in two dims of a tensor}}
  %0 = ktir.compute abs(%x[i, i]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @slice_past_the_end(%x: tensor<4xf16>) {
  // expected-error @below {{reaches position 4 of a dim of size 4}}
  %0 = ktir.compute abs(%x[i + 1]) -> [i] for (i: 4) : tensor<4xf16>
  return
}

// -----

func.func @overlapping_steps(%x: tensor<8xf16>) {
  // expected-error @below {{has loops in dim 0 whose steps do not nest}}
  %0 = ktir.compute abs(%x[i * 2 + j]) -> [i, j] for (i: 2, j: 4) : tensor<2x4xf16>
  return
}
