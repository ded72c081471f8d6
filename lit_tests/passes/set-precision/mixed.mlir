// RUN: parcomp-opt %s -p 'set-precision{precision=bf16-mixed}' | filecheck %s
// RUN: parcomp-opt %s -p autodiff --precision bf16-mixed | filecheck %s --check-prefix=STEP

// A weight with two uses is cast once, and what follows the last product is f32.
func.func @main(%x: tensor<8x4xf32>, %w: tensor<4x4xf32> {nn.role = "parameter"}) -> tensor<f32> {
  // CHECK: %w$bf16 = nn.cast %w
  // CHECK-NEXT: %first = nn.matmul %x$bf16, %w$bf16
  // CHECK-NEXT: %act = nn.relu %first : (tensor<8x4xbf16>)
  // CHECK-NEXT: %second = nn.matmul %act, %w$bf16
  // CHECK-NEXT: %second$f32 = nn.cast %second
  // CHECK-NEXT: %loss = nn.reduce_sum %second$f32
  %first = nn.matmul %x, %w : (tensor<8x4xf32>, tensor<4x4xf32>) -> tensor<8x4xf32>
  %act = nn.relu %first : (tensor<8x4xf32>) -> tensor<8x4xf32>
  %second = nn.matmul %act, %w : (tensor<8x4xf32>, tensor<4x4xf32>) -> tensor<8x4xf32>
  %loss = nn.reduce_sum %second axes [0, 1] : (tensor<8x4xf32>) -> tensor<f32>
  func.return %loss : tensor<f32>
}

// Both products give the weight's gradient in f32, and so is their sum.
// STEP: nn.dot {{.*}} : (tensor<8x4xbf16>, tensor<8x4xbf16>) -> tensor<4x4xf32>
// STEP: nn.dot {{.*}} : (tensor<8x4xbf16>, tensor<8x4xbf16>) -> tensor<4x4xf32>
// STEP-NEXT: nn.add {{.*}} -> tensor<4x4xf32>
