// RUN: parcomp-opt %s --split-input-file -p raise-attention | filecheck %s

// A comparison of positions becomes `causal`, and a division becomes the scale.
// CHECK: func.func @main
// CHECK-NOT: 9x9
// CHECK: %attention_0 = nn.attention %q, %k, %v scale 0.5 causal true :
// CHECK-NEXT: func.return %attention_0
func.func @main(%q: tensor<2x9x4xf32>, %k: tensor<2x9x4xf32>, %v: tensor<2x9x4xf32>) -> tensor<2x9x4xf32> {
  %two = nn.constant value 2.0 : () -> tensor<f32>
  %lowest = nn.constant value -1.0e30 : () -> tensor<f32>
  %rows = nn.iota dim 0 : () -> tensor<9x1xi32>
  %columns = nn.iota dim 1 : () -> tensor<1x9xi32>
  %future = nn.compare %columns, %rows test "gt" : (tensor<1x9xi32>, tensor<9x1xi32>) -> tensor<9x9xi1>
  %products = nn.matmul %q, %k transpose_b true : (tensor<2x9x4xf32>, tensor<2x9x4xf32>) -> tensor<2x9x9xf32>
  %scores = nn.div %products, %two : (tensor<2x9x9xf32>, tensor<f32>) -> tensor<2x9x9xf32>
  %masked = nn.select %future, %lowest, %scores : (tensor<9x9xi1>, tensor<f32>, tensor<2x9x9xf32>) -> tensor<2x9x9xf32>
  %weights = nn.softmax %masked dim 2 : (tensor<2x9x9xf32>) -> tensor<2x9x9xf32>
  %y = nn.matmul %weights, %v : (tensor<2x9x9xf32>, tensor<2x9x4xf32>) -> tensor<2x9x4xf32>
  func.return %y : tensor<2x9x4xf32>
}

// -----

// The gradients read the forward op's results, and no longer its weights.
// CHECK: func.func @main
// CHECK-NOT: 9x7
// CHECK: nn.attention_forward %q, %k, %v scale 1.0
// CHECK-NEXT: nn.attention_backward %g, {{.*}}, %q, %k, %v scale 1.0
// CHECK-NEXT: func.return
func.func @main(%q: tensor<9x4xf32>, %k: tensor<7x4xf32>, %v: tensor<7x3xf32>, %g: tensor<9x3xf32>) -> (tensor<9x3xf32>, tensor<9x4xf32>, tensor<7x3xf32>) {
  %scores = nn.matmul %q, %k transpose_b true : (tensor<9x4xf32>, tensor<7x4xf32>) -> tensor<9x7xf32>
  %weights = nn.softmax %scores dim 1 : (tensor<9x7xf32>) -> tensor<9x7xf32>
  %y = nn.matmul %weights, %v : (tensor<9x7xf32>, tensor<7x3xf32>) -> tensor<9x3xf32>
  %dv = nn.matmul %weights, %g transpose_a true : (tensor<9x7xf32>, tensor<9x3xf32>) -> tensor<7x3xf32>
  %dw = nn.matmul %g, %v transpose_b true : (tensor<9x3xf32>, tensor<7x3xf32>) -> tensor<9x7xf32>
  %ds = nn.softmax_gradient %dw, %weights dim 1 : (tensor<9x7xf32>, tensor<9x7xf32>) -> tensor<9x7xf32>
  %dq = nn.matmul %ds, %k : (tensor<9x7xf32>, tensor<7x4xf32>) -> tensor<9x4xf32>
  func.return %y, %dq, %dv : tensor<9x3xf32>, tensor<9x4xf32>, tensor<7x3xf32>
}

// -----

// An attention op loses its copies of the keys, and its mask of documents.
// CHECK: func.func @main
// CHECK-NOT: 9x9
// CHECK: %y = nn.attention %q, %kv, %kv, {{.*}} scale 1.0 roles "query_segment key_segment" :
func.func @main(%q: tensor<4x9x2xf32>, %kv: tensor<2x9x2xf32>, %documents: tensor<9xi32>) -> tensor<4x9x2xf32> {
  %copies = nn.broadcast %kv dims [0, 2, 3] : (tensor<2x9x2xf32>) -> tensor<2x2x9x2xf32>
  %each = nn.reshape %copies : (tensor<2x2x9x2xf32>) -> tensor<4x9x2xf32>
  %column = nn.reshape %documents : (tensor<9xi32>) -> tensor<1x9x1xi32>
  %same = nn.compare %column, %documents test "eq" : (tensor<1x9x1xi32>, tensor<9xi32>) -> tensor<1x9x9xi1>
  %zero = nn.constant value 0.0 : () -> tensor<f32>
  %lowest = nn.constant value -1.0e9 : () -> tensor<f32>
  %bias = nn.select %same, %zero, %lowest : (tensor<1x9x9xi1>, tensor<f32>, tensor<f32>) -> tensor<1x9x9xf32>
  %y = nn.attention %q, %each, %each, %bias scale 1.0 : (tensor<4x9x2xf32>, tensor<4x9x2xf32>, tensor<4x9x2xf32>, tensor<1x9x9xf32>) -> tensor<4x9x2xf32>
  func.return %y : tensor<4x9x2xf32>
}

// -----

// Weights that are a result stay, and so do those of a pinned op.
// CHECK: func.func @main
// CHECK-NOT: nn.attention
// CHECK: func.return
func.func @main(%q: tensor<8x4xf32>, %k: tensor<8x4xf32>) -> (tensor<8x4xf32>, tensor<8x8xf32>, tensor<8x4xf32>) {
  %scores = nn.matmul %q, %k transpose_b true : (tensor<8x4xf32>, tensor<8x4xf32>) -> tensor<8x8xf32>
  %weights = nn.softmax %scores dim 1 : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %y = nn.matmul %weights, %k : (tensor<8x8xf32>, tensor<8x4xf32>) -> tensor<8x4xf32>
  %again = nn.matmul %k, %q transpose_b true : (tensor<8x4xf32>, tensor<8x4xf32>) -> tensor<8x8xf32>
  %pinned = nn.softmax %again dim 1 strategy [[1, 8]] : (tensor<8x8xf32>) -> tensor<8x8xf32>
  %z = nn.matmul %pinned, %q : (tensor<8x8xf32>, tensor<8x4xf32>) -> tensor<8x4xf32>
  func.return %y, %weights, %z : tensor<8x4xf32>, tensor<8x8xf32>, tensor<8x4xf32>
}
