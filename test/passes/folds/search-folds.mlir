// RUN: ktir-opt %s --split-input-file --ktir-search-folds --mlir-print-local-scope | FileCheck %s

!x = tensor<512x1024xf16, #ktir.sticks<16x512x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "edited_fold_stands"
// CHECK: ktir.time_loop 4 {
// CHECK-NEXT: cores(i / 2) trips(i / 4) :
module attributes {ktir.case = "edited_fold_stands", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    ktir.time_loop 4 {
      %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 512, j: 1024) cores(i / 2) trips(i / 4) : !x
      ktir.yield
    }
    return
  }
}

// -----

!x = tensor<16384x4096xf16, #ktir.sticks<64x16384x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "chain_larger_than_lx_shares_a_loop"
// CHECK: ktir.time_loop
// CHECK-NEXT: exp({{.+}} cores([[CORES:.+]]) trips([[TRIPS:[^)]+]])
// CHECK: neg({{.+}} cores([[CORES]]) trips([[TRIPS]])
module attributes {ktir.case = "chain_larger_than_lx_shares_a_loop", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 16384, j: 4096) : !x
    %y = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 16384, j: 4096) : !x
    return
  }
}

// -----

!x = tensor<512x1024xf16, #ktir.sticks<16x512x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "edited_split_stands"
// CHECK: cores(j / 2) :
module attributes {ktir.case = "edited_split_stands", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 512, j: 1024) cores(j / 2) : !x
    return
  }
}

// -----

!x = tensor<512x1024xf16, #ktir.sticks<16x512x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "fold_for_more_cores_is_made_again"
// CHECK: cores({{[ij]}} / 2) :
module attributes {ktir.case = "fold_for_more_cores_is_made_again", ktir.stage = "sticks", ktir.target = {cores = 2}} {
  func.func @main() {
    %x = ktir.empty : !x
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 512, j: 1024) cores(i / 32) : !x
    return
  }
}
