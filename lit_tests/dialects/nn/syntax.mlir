// RUN: parcomp-opt %s | parcomp-opt | filecheck %s
// RUN: parcomp-opt %s --print-op-generic | parcomp-opt | filecheck %s

// CHECK: parcomp.version = 1
// CHECK: %x: tensor<4x8x16xf32> {nn.role = "batch"}
// CHECK: %w: tensor<32x16xf32> {nn.role = "parameter", nn.init = "normal(0.0, 0.02)"}
func.func @main(
    %x: tensor<4x8x16xf32> {nn.role = "batch"},
    %w: tensor<32x16xf32> {nn.role = "parameter", nn.init = "normal(0.0, 0.02)"},
    %b: tensor<32xf32>
) -> tensor<4x256xf16> {
  // CHECK{LITERAL}: %fc = nn.matmul %x, %w transpose_b true strategy [[4, 1, 1], [1, 1]] : (tensor<4x8x16xf32>, tensor<32x16xf32>) -> tensor<4x8x32xf32>
  %fc = nn.matmul %x, %w transpose_b true strategy [[4, 1, 1], [1, 1]] : (tensor<4x8x16xf32>, tensor<32x16xf32>) -> tensor<4x8x32xf32>
  // An op without a name is named by its kind and its position among those.
  // CHECK-NEXT: %add_0 = nn.add %fc, %b
  // CHECK-NEXT: %add_1 = nn.add %add_0, %b
  %0 = nn.add %fc, %b : (tensor<4x8x32xf32>, tensor<32xf32>) -> tensor<4x8x32xf32>
  %1 = nn.add %0, %b : (tensor<4x8x32xf32>, tensor<32xf32>) -> tensor<4x8x32xf32>
  // A default is not printed.
  // CHECK-NEXT: %norm = nn.layer_norm %add_1 axes [2] :
  %norm = nn.layer_norm %1 axes [2] epsilon 1.0e-05 : (tensor<4x8x32xf32>) -> tensor<4x8x32xf32>
  // CHECK-NEXT: %0 = nn.reshape %norm name "any text/at all" : (tensor<4x8x32xf32>) -> tensor<4x256xf32>
  %2 = nn.reshape %norm name "any text/at all" : (tensor<4x8x32xf32>) -> tensor<4x256xf32>
  // CHECK-NEXT: %half = nn.cast %0 : (tensor<4x256xf32>) -> tensor<4x256xf16>
  %half = nn.cast %2 : (tensor<4x256xf32>) -> tensor<4x256xf16>
  func.return %half : tensor<4x256xf16>
}
