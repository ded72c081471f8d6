// fuzz: {"seed": 43447, "options": {"devices": 1, "cost_model": "time", "random_plan": 320, "precision": "bf16-mixed"}}
builtin.module attributes {parcomp.version = 1} {
  func.func @main(
      %x2: tensor<8x4xf64> {nn.role = "parameter"},
      %x3: tensor<8x5xf64>,
      %x4: tensor<5x8xf64>,
      %attention_forward_0_value1: tensor<8xf64> {nn.role = "parameter"},
      %attention_forward_0_value: tensor<8x8xf64> {nn.role = "parameter"},
      %reshape_0_value: tensor<5x8xf64> {nn.role = "parameter"},
      %cast_0_value: tensor<8x8xf64> {nn.role = "parameter"}
  ) -> (tensor<5x1xf64>) {
    %window_gradient_0 = nn.window_gradient %cast_0_value, %x2 reduce min window [1, 8] strides [1, 2] spread [1, 2] : (tensor<8x8xf64>, tensor<8x4xf64>) -> tensor<8x8xf64>
    %attention_backward_0, %0, %1 = nn.attention_backward %window_gradient_0, %attention_forward_0_value, %attention_forward_0_value1, %window_gradient_0, %reshape_0_value, %x4, %x3 scale 0.4 window [0, 3] offset -1 roles bias : (tensor<8x8xf64>, tensor<8x8xf64>, tensor<8xf64>, tensor<8x8xf64>, tensor<5x8xf64>, tensor<5x8xf64>, tensor<8x5xf64>) -> (tensor<8x8xf64>, tensor<5x8xf64>, tensor<5x8xf64>)
    %2 = nn.constant value 0.25 : () -> tensor<8x1xf64>
    %opaque_0 = xla.opaque %1, %2 what product dims "0 _, _ _ -> 0 _" flops 80 : (tensor<5x8xf64>, tensor<8x1xf64>) -> tensor<5x1xf64>
    func.return %opaque_0 : tensor<5x1xf64>
  }
}
