// fuzz: {"seed": 1, "options": {"devices": 2, "cost_model": "time", "random_plan": 0}}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0, %1 = xla.opaque %x what "reversal" : (tensor<4xf32>) -> (tensor<4xf32>, tensor<f32>)
  %2, %3 = nn.opaque %0, %x code "stand-in" : (tensor<4xf32>, tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>)
  func.return %2 : tensor<4xf32>
}
