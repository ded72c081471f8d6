// fuzz: {"seed": 35412, "options": {"devices": 2, "cost_model": "time", "random_plan": 952, "gradients": true, "precision": "bf16-mixed"}}
builtin.module attributes {parcomp.version = 1} {
  func.func @main(
      %x0: tensor<2x2x5x6xbf16> {nn.role = "parameter"},
      %x1: tensor<2x2x5xi32>,
      %x2: tensor<6x8x6xbf16>
  ) -> (tensor<2x2x5x8xbf16>) {
    %grouped_matmul_0 = nn.grouped_matmul %x0, %x2, %x1 transpose true : (tensor<2x2x5x6xbf16>, tensor<6x8x6xbf16>, tensor<2x2x5xi32>) -> tensor<2x2x5x8xbf16>
    func.return %grouped_matmul_0 : tensor<2x2x5x8xbf16>
  }
}
