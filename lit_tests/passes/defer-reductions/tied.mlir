// RUN: parcomp-opt %s -p defer-reductions | filecheck %s

func.func @main(%x: tensor<8x4xf32>, %y: tensor<8x4xf32>) -> tensor<4xf32> {
  %a = nn.reduce_sum %x axes [0] phase backward placement [[8:1], []] : (tensor<8x4xf32>) -> tensor<4xf32>
  %b = nn.reduce_sum %y axes [0] phase backward placement [[8:1], []] : (tensor<8x4xf32>) -> tensor<4xf32>
  // CHECK{LITERAL}: nn.add %a, %b phase backward placement [[]] pending [8:1] :
  %sum = nn.add %a, %b phase backward placement [[]] : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  // CHECK{LITERAL}: nn.exp %sum phase backward placement [[]] :
  %curved = nn.exp %sum phase backward placement [[]] : (tensor<4xf32>) -> tensor<4xf32>
  func.return %curved : tensor<4xf32>
}
