// RUN: parcomp-opt %s -p decompose | filecheck %s

// The primitives take the composite's placement, and the divisor is the global count.
func.func @main(%x: tensor<8x32xf32>) -> tensor<8xf32> {
  // CHECK{LITERAL}: nn.reduce_sum %x axes [1] placement [[], [8:1]]
  // CHECK-NEXT: nn.constant value 32.0
  // CHECK-NEXT: nn.div
  // CHECK-NOT: nn.reduce_mean
  %mean = nn.reduce_mean %x axes [1] strategy [[1, 8]] : (tensor<8x32xf32>) -> tensor<8xf32>
  func.return %mean : tensor<8xf32>
}
