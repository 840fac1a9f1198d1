// RUN: not ktir-opt %s --split-input-file --torch-to-ktir 2>&1 | FileCheck %s

!x = !torch.vtensor<[8],f16>

// CHECK: error: these ops cannot run on the device:
// CHECK-NEXT: mine.first at model.py:3: it has no lowering
// CHECK-NEXT: mine.second at model.py:7 (head): it has no lowering
module attributes {ktir.options = {strict = true}} {
  func.func @main(%x: !x) -> !x {
    %a = torch.operator "torch.mine.first"(%x) : (!x) -> !x loc("model.py":3:0)
    %b = torch.operator "torch.mine.second"(%a) : (!x) -> !x loc("head"("model.py":7:0))
    return %b : !x
  }
}

// -----

// CHECK: error: aten.neg at {{.+}} does not fit its operands: its result has shape [8]
func.func @main(%x: !torch.vtensor<[8],f16>) -> !torch.vtensor<[9],f16> {
  %y = torch.aten.neg %x : !torch.vtensor<[8],f16> -> !torch.vtensor<[9],f16>
  return %y : !torch.vtensor<[9],f16>
}

// -----

// CHECK: error: expects a host tensor with a static shape and a known dtype
func.func @main(%x: !torch.vtensor<[?],f16>) -> !torch.vtensor<[?],f16> {
  return %x : !torch.vtensor<[?],f16>
}

// -----

// CHECK: error: 'arith.constant' op is not a call of a PyTorch operator
func.func @main() {
  %0 = arith.constant 0 : i32
  return
}

// -----

// CHECK: error: 'func.return' op expects to return tensors only
func.func @main() -> !torch.int {
  %0 = torch.constant.int 0
  return %0 : !torch.int
}

// -----

!x = !torch.vtensor<[8],f16>

// CHECK: error: 'func.func' op expects ktir.mutates = 1 once, on that argument's type
func.func @main(%x: !x) -> (!x {ktir.mutates = 1}) {
  return %x : !x
}

// -----

!x = !torch.vtensor<[8],f16>

// CHECK: error: 'func.func' op expects argument 0 to be an input, weight or buffer
func.func @main(%x: !x {ktir.kind = "constant"}) -> !x {
  return %x : !x
}
