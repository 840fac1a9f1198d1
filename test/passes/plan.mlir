// RUN: ktir-opt %s --split-input-file --ktir-plan | FileCheck %s

!x = tensor<128x256xf16>
!y = tensor<256x128xf16>
!host = !torch.vtensor<[128,256],f16>
!flipped = !torch.vtensor<[256,128],f16>
#same = affine_map<(d0, d1) -> (d0, d1)>
#flip = affine_map<(d0, d1) -> (d1, d0)>

// The second input can be uploaded with its sticks transposed, so the add is the only step.
// CHECK-LABEL: ktir.case = "inputs_laid_out_to_suit"
// CHECK-SAME: ktir.stage = "graph"
// CHECK: opfunc = "add", plan = {lane = 1 : i64, steps = [{core = {{[^}]+}}, position = 0 : i64}]}
module attributes {ktir.case = "inputs_laid_out_to_suit", ktir.stage = "graph"} {
  func.func @main(%a: !host, %b: !flipped) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %y = "ktir.upload"(%b) : (!flipped) -> !y
    %sum = "ktir.compute"(%x, %y) {
      opfunc = "add", sizes = [128, 256], maps = [#same, #flip, #same], operandSegmentSizes = array<i32: 2, 0, 0>
    } : (!x, !y) -> !x
    %result = "ktir.download"(%sum) : (!x) -> !host
    return %result : !host
  }
}

// -----

!x = tensor<16384x4096xf16>
!host = !torch.vtensor<[16384,4096],f16>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "chain_larger_than_lx"
// CHECK: opfunc = "exp", plan = {{.+}}core = [[CORE:.+]], loop = 0 : i64, position = 0 : i64, time = [[TIME:[^}]+]]}
// CHECK: opfunc = "neg", plan = {{.+}}core = [[CORE]], loop = 0 : i64, position = 1 : i64, time = [[TIME]]}
module attributes {ktir.case = "chain_larger_than_lx", ktir.stage = "graph"} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [16384, 4096], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    %n = "ktir.compute"(%e) {
      opfunc = "neg", sizes = [16384, 4096], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    %result = "ktir.download"(%n) : (!x) -> !host
    return %result : !host
  }
}

// -----

!x = tensor<16384x4096xf16>
!host = !torch.vtensor<[16384,4096],f16>
#same = affine_map<(d0, d1) -> (d0, d1)>

// CHECK-LABEL: ktir.case = "baseline_records_nothing"
// CHECK-NOT: plan = {
module attributes {ktir.case = "baseline_records_nothing", ktir.stage = "graph", ktir.options = {planner = "baseline"}} {
  func.func @main(%a: !host) -> !host {
    %x = "ktir.upload"(%a) : (!host) -> !x
    %e = "ktir.compute"(%x) {
      opfunc = "exp", sizes = [16384, 4096], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    %n = "ktir.compute"(%e) {
      opfunc = "neg", sizes = [16384, 4096], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    %result = "ktir.download"(%n) : (!x) -> !host
    return %result : !host
  }
}
