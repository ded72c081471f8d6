// RUN: parcomp-opt %s --split-input-file --verify-diagnostics | filecheck %s

func.func @main(%x: tensor<4x8xf32>, %w: tensor<9x2xf32>) -> tensor<4x2xf32> {
  // CHECK: errors.mlir:5:3: error: nn.matmul: {{.*}}8{{.*}}9
  %y = nn.matmul %x, %w : (tensor<4x8xf32>, tensor<9x2xf32>) -> tensor<4x2xf32>
  func.return %y : tensor<4x2xf32>
}

// -----

func.func @main(%x: tensor<4xf32>, %n: tensor<4xi32>) -> tensor<4xf32> {
  // CHECK: errors.mlir:13:3: error: nn.add: operands are f32 and i32; cast one of them
  %y = nn.add %x, %n : (tensor<4xf32>, tensor<4xi32>) -> tensor<4xf32>
  func.return %y : tensor<4xf32>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<5xf32> {
  // CHECK: error: nn.relu: gives tensor<4xf32>, not tensor<5xf32>; fix the type
  %y = nn.relu %x : (tensor<4xf32>) -> tensor<5xf32>
  func.return %y : tensor<5xf32>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // CHECK: error: unknown op nn.rellu; did you mean 'nn.relu'?
  %y = nn.rellu %x : (tensor<4xf32>) -> tensor<4xf32>
  func.return %y : tensor<4xf32>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<f32> {
  // CHECK: error: nn.reduce_sum: has no attribute 'axis'; did you mean 'axes'?
  %y = nn.reduce_sum %x axis [0] : (tensor<4xf32>) -> tensor<f32>
  func.return %y : tensor<f32>
}

// -----

func.func @main(%input: tensor<4xf32>) -> tensor<4xf32> {
  // CHECK: error: %inptu is not defined above this line; did you mean '%input'?
  %y = nn.relu %inptu : (tensor<4xf32>) -> tensor<4xf32>
  func.return %y : tensor<4xf32>
}

// -----

// CHECK: error: argument 'w' has the role 'paramter'; did you mean 'parameter'?
func.func @main(%w: tensor<4xf32> {nn.role = "paramter"}) -> tensor<4xf32> {
  func.return %w : tensor<4xf32>
}
