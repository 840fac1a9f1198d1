// RUN: ktir-opt %s --split-input-file --ktir-distribute-work --mlir-print-local-scope | FileCheck %s

!x = tensor<512x1024xf16, #ktir.layout<{device_size = [16, 512, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "rows"
// CHECK-SAME: ktir.stage = "spmd"
// CHECK: fold = #ktir.fold<[32, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (d0, 0)>>
module attributes {ktir.case = "rows", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [512, 1024], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<67x256xf16, #ktir.layout<{device_size = [4, 67, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "prime_rows_leave_only_sticks"
// CHECK: fold = #ktir.fold<[4, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (0, d0)>>
module attributes {ktir.case = "prime_rows_leave_only_sticks", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [67, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<100x256xf16, #ktir.layout<{device_size = [4, 100, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "five_cores"
// CHECK: fold = #ktir.fold<[5, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (d0, 0)>>
module attributes {ktir.case = "five_cores", ktir.stage = "sticks", ktir.target = {cores = 5}} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [100, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<4x4096xf16, #ktir.layout<{device_size = [64, 4, 64], dims = [1, 0, 1]}>>
!sums = tensor<4xf16, #ktir.layout<{device_size = [1, 4, 64], dims = [-1, 0, -1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#row = affine_map<(d0, d1) -> (d0)>

// CHECK-LABEL: ktir.case = "split_reduction_on_adjacent_cores"
// CHECK: fold = #ktir.fold<[32, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (d0 floordiv 8, d0 mod 8)>>
module attributes {ktir.case = "split_reduction_on_adjacent_cores", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "sum", sizes = [4, 4096], maps = [#same, #row], operandSegmentSizes = array<i32: 1, 0, 0>,
      reduced = [1]
    } : (!x) -> !sums
    return
  }
}

// -----

!a = tensor<512x4096xf16, #ktir.layout<{device_size = [64, 512, 64], dims = [1, 0, 1]}>>
!b = tensor<4096x4096xf16, #ktir.layout<{device_size = [64, 4096, 64], dims = [1, 0, 1]}>>
!c = tensor<512x4096xf16, #ktir.layout<{device_size = [64, 512, 64], dims = [1, 0, 1]}>>
#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (k, n)>
#c = affine_map<(m, n, k) -> (m, n)>

// CHECK-LABEL: ktir.case = "matmul"
// CHECK: fold = #ktir.fold<[32, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (d0 mod 4, d0 floordiv 4, 0)>>
module attributes {ktir.case = "matmul", ktir.stage = "sticks"} {
  func.func @main() {
    %a = "ktir.empty"() : () -> !a
    %b = "ktir.empty"() : () -> !b
    %c = "ktir.compute"(%a, %b) {
      opfunc = "batchmatmul", sizes = [512, 4096, 4096], maps = [#a, #b, #c], operandSegmentSizes = array<i32: 2, 0, 0>,
      reduced = [2]
    } : (!a, !b) -> !c
    return
  }
}

// -----

!x = tensor<4x4096xf16, #ktir.layout<{device_size = [64, 4, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "span_split_is_not_enlarged"
// CHECK: fold = #ktir.fold<[8, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (d0 mod 4, d0 floordiv 4)>>
module attributes {ktir.case = "span_split_is_not_enlarged", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [4, 4096], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      fold = #ktir.fold<[2, 1, 1, 1], affine_map<(core, corelet, row, time) -> (0, core)>>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<512x1024xf16, #ktir.layout<{device_size = [16, 512, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "plan_is_followed"
// CHECK: fold = #ktir.fold<[2, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (0, d0)>>
module attributes {ktir.case = "plan_is_followed", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [512, 1024], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      plan = {steps = [{position = 0, core = [[1, 2]]}]}
    } : (!x) -> !x
    return
  }
}
