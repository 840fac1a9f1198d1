// RUN: ktir-opt %s --split-input-file --ktir-outline | FileCheck %s

!x = !torch.vtensor<[1,512],f16>
!w = !torch.vtensor<[512,512],f16>

// CHECK-LABEL: ktir.case = "equal_runs"
// CHECK: %[[A:.+]] = call @layer_0(%arg0, %arg1)
// CHECK-NEXT: %[[B:.+]] = call @layer_0(%[[A]], %arg2)
// CHECK-NEXT: return %[[B]]
// CHECK: func.func private @layer_0(
// CHECK: attributes {ktir.kind = "layer"}
// CHECK: torch.aten.linear %arg0, %arg1
// CHECK: torch.aten.mul.Scalar
// CHECK: %[[RELU:.+]] = torch.aten.relu
// CHECK-NEXT: return %[[RELU]]
module attributes {ktir.case = "equal_runs"} {
  func.func @main(%x: !x, %u: !w {ktir.kind = "weight", ktir.name = "a.linear.weight"},
                  %v: !w {ktir.kind = "weight", ktir.name = "b.linear.weight"}) -> !x {
    %none = torch.constant.none
    %two = torch.constant.int 2
    %a0 = torch.aten.linear %x, %u, %none : !x, !w, !torch.none -> !x loc("a.linear")
    %a1 = torch.aten.mul.Scalar %a0, %two : !x, !torch.int -> !x loc("a")
    %a2 = torch.aten.relu %a1 : !x -> !x loc("a")
    %b0 = torch.aten.linear %a2, %v, %none : !x, !w, !torch.none -> !x loc("b.linear")
    %b1 = torch.aten.mul.Scalar %b0, %two : !x, !torch.int -> !x loc("b")
    %b2 = torch.aten.relu %b1 : !x -> !x loc("b")
    return %b2 : !x
  }
}

// -----

!x = !torch.vtensor<[1,512],f16>
!w = !torch.vtensor<[512,512],f16>

// CHECK-LABEL: ktir.case = "one_module_called_twice"
// CHECK: %[[A:.+]] = call @layer_0(%arg0, %arg1)
// CHECK-NEXT: %[[B:.+]] = call @layer_0(%[[A]], %arg1)
// CHECK-NEXT: return %[[B]]
module attributes {ktir.case = "one_module_called_twice"} {
  func.func @main(%x: !x, %u: !w {ktir.kind = "weight", ktir.name = "a.linear.weight"},
                  %v: !w {ktir.kind = "weight", ktir.name = "b.linear.weight"}) -> !x {
    %none = torch.constant.none
    %two = torch.constant.int 2
    %a0 = torch.aten.linear %x, %u, %none : !x, !w, !torch.none -> !x loc("a.linear")
    %a1 = torch.aten.mul.Scalar %a0, %two : !x, !torch.int -> !x loc("a")
    %a2 = torch.aten.relu %a1 : !x -> !x loc("a")
    %b0 = torch.aten.linear %a2, %u, %none : !x, !w, !torch.none -> !x loc("a.linear")
    %b1 = torch.aten.mul.Scalar %b0, %two : !x, !torch.int -> !x loc("a")
    %b2 = torch.aten.relu %b1 : !x -> !x loc("a")
    return %b2 : !x
  }
}

// -----

!x = !torch.vtensor<[1,512],f16>
!w = !torch.vtensor<[512,512],f16>

// CHECK-LABEL: ktir.case = "negative_other_constant"
// CHECK-NOT: @layer
module attributes {ktir.case = "negative_other_constant"} {
  func.func @main(%x: !x, %u: !w {ktir.kind = "weight", ktir.name = "a.linear.weight"},
                  %v: !w {ktir.kind = "weight", ktir.name = "b.linear.weight"}) -> !x {
    %none = torch.constant.none
    %two = torch.constant.int 2
    %three = torch.constant.int 3
    %a0 = torch.aten.linear %x, %u, %none : !x, !w, !torch.none -> !x loc("a.linear")
    %a1 = torch.aten.mul.Scalar %a0, %two : !x, !torch.int -> !x loc("a")
    %a2 = torch.aten.relu %a1 : !x -> !x loc("a")
    %b0 = torch.aten.linear %a2, %v, %none : !x, !w, !torch.none -> !x loc("b.linear")
    %b1 = torch.aten.mul.Scalar %b0, %three : !x, !torch.int -> !x loc("b")
    %b2 = torch.aten.relu %b1 : !x -> !x loc("b")
    return %b2 : !x
  }
}

// -----

!x = !torch.vtensor<[1,512],f16>
!w = !torch.vtensor<[512,512],f16>

// CHECK-LABEL: ktir.case = "negative_other_op"
// CHECK-NOT: @layer
module attributes {ktir.case = "negative_other_op"} {
  func.func @main(%x: !x, %u: !w {ktir.kind = "weight", ktir.name = "a.linear.weight"},
                  %v: !w {ktir.kind = "weight", ktir.name = "b.linear.weight"}) -> !x {
    %none = torch.constant.none
    %two = torch.constant.int 2
    %a0 = torch.aten.linear %x, %u, %none : !x, !w, !torch.none -> !x loc("a.linear")
    %a1 = torch.aten.mul.Scalar %a0, %two : !x, !torch.int -> !x loc("a")
    %a2 = torch.aten.relu %a1 : !x -> !x loc("a")
    %b0 = torch.aten.linear %a2, %v, %none : !x, !w, !torch.none -> !x loc("b.linear")
    %b1 = torch.aten.mul.Scalar %b0, %two : !x, !torch.int -> !x loc("b")
    %b2 = torch.aten.tanh %b1 : !x -> !x loc("b")
    return %b2 : !x
  }
}

// -----

!x = !torch.vtensor<[1,64],f16>
!w = !torch.vtensor<[64,64],f16>

// The weight is too small to hide the passage of each result through LPDDR5.
// CHECK-LABEL: ktir.case = "negative_short_and_light"
// CHECK-NOT: @layer
module attributes {ktir.case = "negative_short_and_light"} {
  func.func @main(%x: !x, %u: !w {ktir.kind = "weight", ktir.name = "a.linear.weight"},
                  %v: !w {ktir.kind = "weight", ktir.name = "b.linear.weight"}) -> !x {
    %none = torch.constant.none
    %two = torch.constant.int 2
    %a0 = torch.aten.linear %x, %u, %none : !x, !w, !torch.none -> !x loc("a.linear")
    %a1 = torch.aten.mul.Scalar %a0, %two : !x, !torch.int -> !x loc("a")
    %a2 = torch.aten.relu %a1 : !x -> !x loc("a")
    %b0 = torch.aten.linear %a2, %v, %none : !x, !w, !torch.none -> !x loc("b.linear")
    %b1 = torch.aten.mul.Scalar %b0, %two : !x, !torch.int -> !x loc("b")
    %b2 = torch.aten.relu %b1 : !x -> !x loc("b")
    return %b2 : !x
  }
}

// -----

!x = !torch.vtensor<[1,512],f16>
!w = !torch.vtensor<[512,512],f16>

// CHECK-LABEL: ktir.case = "negative_picked_out_by_an_option"
// CHECK-NOT: @layer
module attributes {
  ktir.case = "negative_picked_out_by_an_option",
  ktir.options = {quantize = "int8", quantize_exclude = ["b"]}
} {
  func.func @main(%x: !x, %u: !w {ktir.kind = "weight", ktir.name = "a.linear.weight"},
                  %v: !w {ktir.kind = "weight", ktir.name = "b.linear.weight"}) -> !x {
    %none = torch.constant.none
    %two = torch.constant.int 2
    %a0 = torch.aten.linear %x, %u, %none : !x, !w, !torch.none -> !x loc("a.linear")
    %a1 = torch.aten.mul.Scalar %a0, %two : !x, !torch.int -> !x loc("a")
    %a2 = torch.aten.relu %a1 : !x -> !x loc("a")
    %b0 = torch.aten.linear %a2, %v, %none : !x, !w, !torch.none -> !x loc("b.linear")
    %b1 = torch.aten.mul.Scalar %b0, %two : !x, !torch.int -> !x loc("b")
    %b2 = torch.aten.relu %b1 : !x -> !x loc("b")
    return %b2 : !x
  }
}
