// RUN: parcomp-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: control.scan "sum": its body must yield (tensor<4xf32>)
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %sum = control.scan %x trips 2 carries 1 : (tensor<4xf32>) -> tensor<4xf32> {
  ^body(%h: tensor<4xf32>):
    %i = control.index : () -> tensor<i32>
    control.yield %i : tensor<i32>
  }
  func.return %sum : tensor<4xf32>
}

// -----
// CHECK: nn.add "next": uses a value from outside its loop; pass it as an operand
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %sum = control.scan %x trips 2 carries 1 : (tensor<4xf32>) -> tensor<4xf32> {
  ^body(%h: tensor<4xf32>):
    %next = nn.add %h, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    control.yield %next : tensor<4xf32>
  }
  func.return %sum : tensor<4xf32>
}

// -----
// CHECK: control.scan: dim 0 of tensor<4xf32> must be its 2 trips
func.func @main(%x: tensor<4xf32>) -> tensor<2xf32> {
  %each = control.scan %x trips 2 slices 1 : (tensor<4xf32>) -> tensor<2xf32> {
  ^body(%h: tensor<f32>):
    control.yield %h : tensor<f32>
  }
  func.return %each : tensor<2xf32>
}

// -----
// CHECK: control.index "i": is outside a loop
func.func @main() -> tensor<i32> {
  %i = control.index : () -> tensor<i32>
  func.return %i : tensor<i32>
}

// -----
// CHECK: there is no function 'layr'; did you mean 'layer'?
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = func.call @layr(%x) : (tensor<4xf32>) -> tensor<4xf32>
  func.return %y : tensor<4xf32>
}
func.func private @layer(%h: tensor<4xf32>) -> tensor<4xf32> {
  func.return %h : tensor<4xf32>
}

// -----
// CHECK: the function 'layer' calls itself; use a loop
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  func.return %x : tensor<4xf32>
}
func.func private @layer(%h: tensor<4xf32>) -> tensor<4xf32> {
  %y = func.call @layer(%h) : (tensor<4xf32>) -> tensor<4xf32>
  func.return %y : tensor<4xf32>
}

// -----
// CHECK: control.scan "sum": a loop goes to the chunk of its body
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %sum = control.scan %x trips 2 carries 1 chunk 1 : (tensor<4xf32>) -> tensor<4xf32> {
  ^body(%h: tensor<4xf32>):
    %next = nn.add %h, %h : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    control.yield %next : tensor<4xf32>
  }
  func.return %sum : tensor<4xf32>
}
