// RUN: parcomp-opt %s -p 'propagate-strategies{devices=4}' | filecheck %s

// One pin gives a column-parallel product before it, and a row-parallel one after it.
// CHECK{LITERAL}: %w1: tensor<16x32xf32> {dist.layout = #dist.layout<[[], [4:1]]>}
// CHECK{LITERAL}: %w2: tensor<32x16xf32> {dist.layout = #dist.layout<[[4:1], []]>}
func.func @main(%x: tensor<8x16xf32>, %w1: tensor<16x32xf32>, %w2: tensor<32x16xf32>) -> (tensor<8x16xf32>, tensor<32x8xf32>, tensor<8x16xf32>) {
  // CHECK{LITERAL}: nn.matmul %x, %w1 placement [[], [], [4:1]]
  %up = nn.matmul %x, %w1 : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
  %act = nn.relu %up strategy [[1, 4]] : (tensor<8x32xf32>) -> tensor<8x32xf32>
  // CHECK{LITERAL}: nn.matmul %act, %w2 placement [[], [4:1], []]
  %down = nn.matmul %act, %w2 : (tensor<8x32xf32>, tensor<32x16xf32>) -> tensor<8x16xf32>
  // CHECK{LITERAL}: nn.transpose %act perm [1, 0] placement [[], [4:1]]
  %turned = nn.transpose %act perm [1, 0] : (tensor<8x32xf32>) -> tensor<32x8xf32>
  // CHECK{LITERAL}: nn.exp %x placement [[], []]
  %unreached = nn.exp %x : (tensor<8x16xf32>) -> tensor<8x16xf32>
  func.return %down, %turned, %unreached : tensor<8x16xf32>, tensor<32x8xf32>, tensor<8x16xf32>
}
