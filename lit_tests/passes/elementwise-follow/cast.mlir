// RUN: parcomp-opt %s -p elementwise-follow | filecheck %s
// RUN: parcomp-opt %s -p elementwise-follow,search-strategies | filecheck %s --check-prefix SEARCH

func.func @main(%x: tensor<64x64xf16> {nn.role = "batch"}, %w: tensor<64x64xf32> {nn.role = "parameter"}) -> tensor<64x64xf16> {
  // CHECK: nn.cast %w follows true
  // SEARCH{LITERAL}: nn.cast %w follows true placement [[], []]
  %half = nn.cast %w : (tensor<64x64xf32>) -> tensor<64x64xf16>
  // CHECK{LITERAL}: nn.matmul %x, %half strategy [[8, 1], [1, 1]] :
  %fc = nn.matmul %x, %half strategy [[8, 1], [1, 1]] : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf16>
  // CHECK: nn.add %fc, %x :
  %sum = nn.add %fc, %x : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf16>
  func.return %sum : tensor<64x64xf16>
}
