// RUN: parcomp-opt %s -p dce | filecheck %s

// CHECK: @main(%x: tensor<4xf32>, %unused: tensor<4xf32>)
// CHECK-NEXT: %kept = nn.exp %x
// CHECK-NEXT: func.return %kept
// CHECK-NOT: helper
func.func @main(%x: tensor<4xf32>, %unused: tensor<4xf32>) -> tensor<4xf32> {
  %0 = nn.sin %unused : (tensor<4xf32>) -> tensor<4xf32>
  %1 = func.call @helper(%0) : (tensor<4xf32>) -> tensor<4xf32>
  %kept = nn.exp %x : (tensor<4xf32>) -> tensor<4xf32>
  func.return %kept : tensor<4xf32>
}
func.func private @helper(%x: tensor<4xf32>) -> tensor<4xf32> {
  func.return %x : tensor<4xf32>
}
