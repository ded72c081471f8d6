// RUN: parcomp-opt %s -p cse | filecheck %s

// An op in another phase is a recomputation, and one with another pin is another op.
// CHECK: %first = nn.exp %x :
// CHECK-NEXT: %again = nn.exp %x phase backward
// CHECK-NEXT: %pinned = nn.exp %x strategy
// CHECK-NEXT: func.return %first, %first, %again, %pinned
func.func @main(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
  %first = nn.exp %x : (tensor<4xf32>) -> tensor<4xf32>
  %twin = nn.exp %x : (tensor<4xf32>) -> tensor<4xf32>
  %again = nn.exp %x phase backward : (tensor<4xf32>) -> tensor<4xf32>
  %pinned = nn.exp %x strategy [[2]] : (tensor<4xf32>) -> tensor<4xf32>
  func.return %first, %twin, %again, %pinned : tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
}
