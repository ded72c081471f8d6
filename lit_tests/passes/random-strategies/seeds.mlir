// RUN: parcomp-opt %s -p 'random-strategies{random_plan=1 devices=12}' -o %t.first
// RUN: filecheck %s < %t.first
// RUN: parcomp-opt %s -p random-strategies --random-plan 1 --devices 12 | diff - %t.first
// RUN: parcomp-opt %s -p random-strategies --random-plan 2 --devices 12 | not diff - %t.first

func.func @main(%x: tensor<24x24xf32>) -> tensor<24x24xf32> {
  // CHECK: nn.matmul %x, %x placement
  %a = nn.matmul %x, %x : (tensor<24x24xf32>, tensor<24x24xf32>) -> tensor<24x24xf32>
  // CHECK{LITERAL}: nn.relu %a strategy [[3, 4]] placement [[3:4], [4:1]]
  %b = nn.relu %a strategy [[3, 4]] : (tensor<24x24xf32>) -> tensor<24x24xf32>
  // CHECK: nn.matmul %b, %a placement
  %c = nn.matmul %b, %a : (tensor<24x24xf32>, tensor<24x24xf32>) -> tensor<24x24xf32>
  func.return %c : tensor<24x24xf32>
}
