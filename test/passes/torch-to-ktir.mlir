// RUN: ktir-opt %s --split-input-file --torch-to-ktir --mlir-print-local-scope | FileCheck %s

!x = !torch.vtensor<[8,64],f16>
!w = !torch.vtensor<[32,64],f16>
!y = !torch.vtensor<[8,32],f16>

// The weight is read as it is stored, and stays on the device.
// CHECK-LABEL: ktir.case = "linear"
// CHECK-SAME: ktir.stage = "graph"
// CHECK: %[[X:.+]] = "ktir.upload"(%arg0) : {{.+}} -> tensor<8x64xf16>
// CHECK: %[[W:.+]] = "ktir.upload"(%arg1) {resident}
// CHECK: %[[Y:.+]] = "ktir.compute"(%[[X]], %[[W]])
// CHECK-SAME: -> (d0, d2)>, {{.+}} -> (d1, d2)>, {{.+}} -> (d0, d1)>
// CHECK-SAME: opfunc = "batchmatmul", reduced = [2], sizes = [8, 32, 64]
// CHECK-NEXT: "ktir.download"(%[[Y]])
module attributes {ktir.case = "linear"} {
  func.func @main(%x: !x, %w: !w {ktir.kind = "weight"}) -> !y {
    %none = torch.constant.none
    %y = torch.aten.linear %x, %w, %none : !x, !w, !torch.none -> !y
    return %y : !y
  }
}

// -----

!x = !torch.vtensor<[8,64],f16>
!half = !torch.vtensor<[4,64],f16>
!y = !torch.vtensor<[64,4],f16>

// CHECK-LABEL: ktir.case = "views_fold_and_repeats_are_shared"
// CHECK: %[[EXP:.+]] = "ktir.compute"
// CHECK-SAME: (d0, d1) -> (d1 * 2 + 1, d0)>
// CHECK-SAME: opfunc = "exp"
// CHECK-NEXT: "ktir.compute"(%[[EXP]], %[[EXP]]) {{.+}} opfunc = "mul"
// CHECK-NEXT: "ktir.download"
module attributes {ktir.case = "views_fold_and_repeats_are_shared"} {
  func.func @main(%x: !x) -> !y {
    %none = torch.constant.none
    %0 = torch.constant.int 0
    %1 = torch.constant.int 1
    %2 = torch.constant.int 2
    %odd = torch.aten.slice.Tensor %x, %0, %1, %none, %2
        : !x, !torch.int, !torch.int, !torch.none, !torch.int -> !half
    %t = torch.aten.t %odd : !half -> !y
    %a = torch.aten.exp %t : !y -> !y
    %b = torch.aten.exp %t : !y -> !y
    %y = torch.aten.mul.Tensor %a, %b : !y, !y -> !y
    return %y : !y
  }
}

// -----

!x = !torch.vtensor<[8,64],f32>

// CHECK-LABEL: ktir.case = "no_float32_form"
// CHECK: opfunc = "fp32todl16"{{.+}} -> tensor<8x64x!ktir.dl16>
// CHECK-NEXT: opfunc = "tanh"
// CHECK-NEXT: opfunc = "dl16tofp32"
// CHECK-NEXT: opfunc = "neg"{{.+}} -> tensor<8x64xf32>
module attributes {ktir.case = "no_float32_form", ktir.options = {fast_math = true}} {
  func.func @main(%x: !x) -> !x {
    %t = torch.aten.tanh %x : !x -> !x
    %y = torch.aten.neg %t : !x -> !x
    return %y : !x
  }
}

// -----

!cache = !torch.vtensor<[16,64],f16>
!row = !torch.vtensor<[1,64],f16>
!at = !torch.vtensor<[1],si64>

// CHECK-LABEL: ktir.case = "cache_write"
// CHECK-NOT: ktir.mutates
// CHECK: %[[AT:.+]] = call @prep(%arg1)
// CHECK: %[[INDEX:.+]] = "ktir.upload"(%[[AT]]) {limit = 16 : i64}
// CHECK: %[[CACHE:.+]] = "ktir.upload"(%arg0) {resident}
// CHECK: %[[NEW:.+]] = "ktir.compute"(%{{.+}}, %[[INDEX]], %[[CACHE]]) {{.+}} -> (s0, d0)>
// CHECK: "ktir.write_back"(%[[NEW]], %arg0, %[[AT]]) {dim = 0 : i64}
// CHECK: func.func private @prep({{.+}}ktir.kind = "prep", ktir.ops = ["aten.neg"]
module attributes {ktir.case = "cache_write"} {
  func.func @main(%cache: !cache {ktir.kind = "buffer"}, %at: !at, %row: !row)
      -> (!cache {ktir.mutates = 0}) {
    %0 = torch.constant.int 0
    %index = torch.aten.neg %at : !at -> !at
    %new = torch.operator "torch.aten.index_copy"(%cache, %0, %index, %row)
        : (!cache, !torch.int, !at, !row) -> !cache
    return %new : !cache
  }
}

// -----

!x = !torch.vtensor<[8,64],f16>

// CHECK-LABEL: ktir.case = "load_and_graph_break"
// CHECK: %[[W:.+]] = call @load(%arg1)
// CHECK: "ktir.upload"(%[[W]]) {resident}
// CHECK: opfunc = "mul"
// CHECK: %[[DOWN:.+]] = "ktir.download"
// CHECK: %[[BACK:.+]] = call @host_0(%[[DOWN]])
// CHECK: "ktir.upload"(%[[BACK]]) :
// CHECK: opfunc = "neg"
// CHECK: @load({{.+}}ktir.kind = "load", ktir.ops = ["aten.exp"]
// CHECK: @host_0({{.+}}ktir.kind = "host", ktir.ops = ["mine.op"], ktir.reason = "it has no lowering"
module attributes {ktir.case = "load_and_graph_break"} {
  func.func @main(%x: !x, %w: !x {ktir.kind = "weight"}) -> !x {
    %scale = torch.aten.exp %w : !x -> !x
    %scaled = torch.aten.mul.Tensor %x, %scale : !x, !x -> !x
    %odd = torch.operator "torch.mine.op"(%scaled) : (!x) -> !x
    %y = torch.aten.neg %odd : !x -> !x
    return %y : !x
  }
}
