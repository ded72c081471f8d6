// RUN: parcomp-opt %s -p 'default-strategies{devices=6}' | filecheck %s

func.func @main(%x: tensor<12x8xf32> {nn.role = "batch"}, %w: tensor<8x6xf32> {nn.role = "parameter"}, %v: tensor<5xf32>) -> (tensor<12x6xf32>, tensor<5xf32>) {
  // CHECK{LITERAL}: nn.matmul %x, %w placement [[6:1], [], []]
  %fc = nn.matmul %x, %w : (tensor<12x8xf32>, tensor<8x6xf32>) -> tensor<12x6xf32>
  // CHECK{LITERAL}: nn.relu %fc strategy [[2, 3]] placement [[2:3], [3:1]]
  %pinned = nn.relu %fc strategy [[2, 3]] : (tensor<12x6xf32>) -> tensor<12x6xf32>
  // The devices do not divide its first dim, so it runs whole.
  // CHECK{LITERAL}: nn.exp %v placement [[]]
  %odd = nn.exp %v : (tensor<5xf32>) -> tensor<5xf32>
  func.return %pinned, %odd : tensor<12x6xf32>, tensor<5xf32>
}
