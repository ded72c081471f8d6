// fuzz: {"seed": 45009, "options": {"devices": 3, "cost_model": "classic", "random_plan": 263}}
builtin.module attributes {parcomp.version = 1} {
  func.func @main(
      %mul_0_value: tensor<12x6x3xf16> {nn.role = "parameter"}
  ) -> (tensor<1x1x1xf16>) {
    %reduce_prod_0 = nn.reduce_prod %mul_0_value axes [1, 0, 2] keep_dims true : (tensor<12x6x3xf16>) -> tensor<1x1x1xf16>
    func.return %reduce_prod_0 : tensor<1x1x1xf16>
  }
}
