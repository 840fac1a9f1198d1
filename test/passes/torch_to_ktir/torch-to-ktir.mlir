// RUN: ktir-opt %s --split-input-file --torch-to-ktir | FileCheck %s

!x = !torch.vtensor<[8,64],f16>
!w = !torch.vtensor<[32,64],f16>
!y = !torch.vtensor<[8,32],f16>

// The weight is read as it is stored, and stays on the device.
// CHECK-LABEL: ktir.case = "linear"
// CHECK-SAME: ktir.stage = "graph"
// CHECK: %[[X:.+]] = ktir.upload %arg0 : tensor<8x64xf16>
// CHECK: %[[W:.+]] = ktir.upload %arg1 resident
// CHECK: %[[Y:.+]] = ktir.compute batchmatmul(%[[X]][i, k], %[[W]][j, k]) -> [i, j] for (i: 8, j: 32, reduce k: 64)
// CHECK-NEXT: ktir.download %[[Y]]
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
// CHECK: %[[EXP:.+]] = ktir.compute exp(%0[j * 2 + 1, i])
// CHECK-NEXT: ktir.compute mul(%[[EXP]][i, j], %[[EXP]][i, j])
// CHECK-NEXT: ktir.download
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
// CHECK: ktir.compute fp32todl16({{.+}} : tensor<8x64x!ktir.dl16>
// CHECK-NEXT: ktir.compute tanh(
// CHECK-NEXT: ktir.compute dl16tofp32(
// CHECK-NEXT: ktir.compute neg({{.+}} : tensor<8x64xf32>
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
// CHECK: %[[INDEX:.+]] = ktir.upload %[[AT]] limit 16
// CHECK: %[[CACHE:.+]] = ktir.upload %arg0 resident
// CHECK: %[[NEW:.+]] = ktir.compute identity({{.+}}) into %[[CACHE]][%[[INDEX]][{{.*}}], i]
// CHECK: ktir.write_back %[[NEW]] to %arg0[%[[AT]]{{\]}} dim 0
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
// CHECK: ktir.upload %[[W]] resident
// CHECK: ktir.compute mul(
// CHECK: %[[DOWN:.+]] = ktir.download
// CHECK: %[[BACK:.+]] = call @host_0(%[[DOWN]])
// CHECK: ktir.upload %[[BACK]] :
// CHECK: ktir.compute neg(
// CHECK: @load({{.+}}ktir.kind = "load", ktir.ops = ["aten.exp"]
// CHECK: func.func private @host_0(
// CHECK: ktir.kind = "host",
// CHECK: ktir.ops = ["mine.op"],
// CHECK: ktir.reason = "it has no lowering"
module attributes {ktir.case = "load_and_graph_break"} {
  func.func @main(%x: !x, %w: !x {ktir.kind = "weight"}) -> !x {
    %scale = torch.aten.exp %w : !x -> !x
    %scaled = torch.aten.mul.Tensor %x, %scale : !x, !x -> !x
    %odd = torch.operator "torch.mine.op"(%scaled) : (!x) -> !x
    %y = torch.aten.neg %odd : !x -> !x
    return %y : !x
  }
}
