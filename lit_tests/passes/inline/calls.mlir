// RUN: parcomp-opt %s -p inline | filecheck %s

// CHECK:     %first.act = nn.relu %x
// CHECK:     %second.act = nn.relu %first.act
// CHECK-NOT: func.call
// CHECK-NOT: @layer
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %first = func.call @layer(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %second = func.call @layer(%first) : (tensor<4xf32>) -> tensor<4xf32>
  func.return %second : tensor<4xf32>
}
func.func private @layer(%h: tensor<4xf32>) -> tensor<4xf32> {
  %act = nn.relu %h : (tensor<4xf32>) -> tensor<4xf32>
  func.return %act : tensor<4xf32>
}
