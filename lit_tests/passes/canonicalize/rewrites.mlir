// RUN: parcomp-opt %s --split-input-file -p canonicalize | filecheck %s

// Constants fold, and the result keeps the op's name.
// CHECK-LABEL: @fold
// CHECK-NEXT: %sum = nn.constant value [2, 3, 4] :
// CHECK-NEXT: func.return %sum
func.func @fold() -> tensor<3xi32> {
  %0 = nn.iota dim 0 : () -> tensor<3xi32>
  %1 = nn.constant value 2 : () -> tensor<i32>
  %sum = nn.add %0, %1 : (tensor<3xi32>, tensor<i32>) -> tensor<3xi32>
  func.return %sum : tensor<3xi32>
}

// -----

// Views merge within a phase.
// CHECK-LABEL: @views
// CHECK-NEXT: %flat = nn.reshape %x phase backward : (tensor<2x6xf32>) -> tensor<12xf32>
// CHECK-NEXT: func.return %flat
func.func @views(%x: tensor<2x6xf32>) -> tensor<12xf32> {
  %0 = nn.transpose %x perm [1, 0] : (tensor<2x6xf32>) -> tensor<6x2xf32>
  %1 = nn.transpose %0 perm [1, 0] : (tensor<6x2xf32>) -> tensor<2x6xf32>
  %2 = nn.reshape %1 phase backward : (tensor<2x6xf32>) -> tensor<3x4xf32>
  %flat = nn.reshape %2 phase backward : (tensor<3x4xf32>) -> tensor<12xf32>
  func.return %flat : tensor<12xf32>
}

// -----

// Adding 0.0 turns -0.0 into 0.0, so it stays. So does a pinned op.
// CHECK-LABEL: @exact
// CHECK: %plus = nn.add %x, %zero
// CHECK-NEXT{LITERAL}: %held = nn.reshape %plus strategy [[2]]
// CHECK-NEXT: func.return %held
func.func @exact(%x: tensor<4xf32>) -> tensor<4xf32> {
  %zero = nn.constant value 0.0 : () -> tensor<f32>
  %minus = nn.sub %x, %zero : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %plus = nn.add %minus, %zero : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %held = nn.reshape %plus strategy [[2]] : (tensor<4xf32>) -> tensor<4xf32>
  func.return %held : tensor<4xf32>
}
