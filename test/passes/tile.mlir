// RUN: ktir-opt %s --split-input-file --ktir-tile --mlir-print-local-scope | FileCheck %s

!x = tensor<64x4096xf16, #ktir.layout<{device_size = [64, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "split_is_enough"
// CHECK: fold = #ktir.fold<[1, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (0, 0)>>
// CHECK-NOT: loop =
module attributes {ktir.case = "split_is_enough", ktir.stage = "sticks", ktir.target = {cores = 32, span_bytes = 65536}} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 4096], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x4096xf16, #ktir.layout<{device_size = [64, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "one_core_needs_a_loop"
// CHECK: fold = #ktir.fold<[1, 1, 1, 8], affine_map<(d0, d1, d2, d3) -> (0, d3)>>, loop = 0
module attributes {ktir.case = "one_core_needs_a_loop", ktir.stage = "sticks", ktir.target = {cores = 1, span_bytes = 65536}} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 4096], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x2368xf16, #ktir.layout<{device_size = [37, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "prime_stick_count_is_padded"
// CHECK: fold = #ktir.fold<[1, 1, 1, 2], affine_map<(d0, d1, d2, d3) -> (0, d3)>>
// CHECK-SAME: device_size = [38, 64, 64]
module attributes {ktir.case = "prime_stick_count_is_padded", ktir.stage = "sticks", ktir.target = {cores = 1, span_bytes = 163840}} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 2368], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x1024xf16, #ktir.layout<{device_size = [16, 64, 64], dims = [1, 0, 1]}>>
!sums = tensor<64xf16, #ktir.layout<{device_size = [1, 64, 64], dims = [-1, 0, -1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#row = affine_map<(d0, d1) -> (d0)>

// CHECK-LABEL: ktir.case = "long_reduced_dim_is_peeled"
// CHECK: %[[LOW:.+]] = "ktir.compute"{{.+}} opfunc = "sum", reduced = [1], sizes = [64, 512]
// CHECK: %[[HIGH:.+]] = "ktir.compute"{{.+}}(d0, d1 + 512){{.+}} opfunc = "sum"
// CHECK: "ktir.compute"(%[[LOW]], %[[HIGH]]) {{.+}} opfunc = "add"
module attributes {ktir.case = "long_reduced_dim_is_peeled", ktir.stage = "sticks", ktir.target = {cores = 1, span_bytes = 65536}} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "sum", sizes = [64, 1024], maps = [#same, #row], operandSegmentSizes = array<i32: 1, 0, 0>,
      reduced = [1]
    } : (!x) -> !sums
    return
  }
}

// -----

!x = tensor<64x64xf16, #ktir.layout<{device_size = [1, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "plan_is_followed"
// CHECK: fold = #ktir.fold<[1, 1, 1, 4], affine_map<(d0, d1, d2, d3) -> (d3, 0)>>, loop = 7
module attributes {ktir.case = "plan_is_followed", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 64], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      plan = {steps = [{position = 0, core = [[0, 2]], time = [[0, 4]], loop = 7}]}
    } : (!x) -> !x
    return
  }
}
