builtin.module attributes {parcomp.version = 1, dist.devices = 4, dist.plan = {cost_model = "time", cost = "0.000492210292969", cluster = "slow", optimal = false}, dist.local = true} {
  func.func @main(
      %tokens: tensor<2x6xi32> {nn.role = "batch", dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 6]},
      %labels: tensor<2x6xi32> {nn.role = "batch", dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 6]},
      %tokens.weight: tensor<12x16xf32> {nn.role = "parameter", nn.init = "normal(0.0, 1.0)", dist.layout = #dist.layout<[[], []]>, dist.whole = [12, 16], dist.bucket = 1},
      %norm.gamma: tensor<16xf32> {nn.role = "parameter", nn.init = "ones", dist.layout = #dist.layout<[[]]>, dist.whole = [16], dist.bucket = 1},
      %norm.beta: tensor<16xf32> {nn.role = "parameter", nn.init = "zeros", dist.layout = #dist.layout<[[]]>, dist.whole = [16], dist.bucket = 1},
      %query.weight: tensor<16x16xf32> {nn.role = "parameter", nn.init = "xavier(1.0)", dist.layout = #dist.layout<[[], []]>, dist.whole = [16, 16], dist.bucket = 1},
      %query.bias: tensor<16xf32> {nn.role = "parameter", nn.init = "zeros", dist.layout = #dist.layout<[[]]>, dist.whole = [16], dist.bucket = 1},
      %key.weight: tensor<16x16xf32> {nn.role = "parameter", nn.init = "xavier(1.0)", dist.layout = #dist.layout<[[], []]>, dist.whole = [16, 16], dist.bucket = 1},
      %key.bias: tensor<16xf32> {nn.role = "parameter", nn.init = "zeros", dist.layout = #dist.layout<[[]]>, dist.whole = [16], dist.bucket = 1},
      %value.weight: tensor<16x16xf32> {nn.role = "parameter", nn.init = "xavier(1.0)", dist.layout = #dist.layout<[[], []]>, dist.whole = [16, 16], dist.bucket = 1},
      %value.bias: tensor<16xf32> {nn.role = "parameter", nn.init = "zeros", dist.layout = #dist.layout<[[]]>, dist.whole = [16], dist.bucket = 1},
      %bias: tensor<1x4x6x6xf32> {nn.role = "parameter", nn.init = "normal(0.0, 1.0)", dist.layout = #dist.layout<[[], [], [], []]>, dist.whole = [1, 4, 6, 6], dist.bucket = 1},
      %up.weight: tensor<32x16xf32> {nn.role = "parameter", nn.init = "xavier(1.0)", dist.layout = #dist.layout<[[], []]>, dist.whole = [32, 16], dist.bucket = 1},
      %up.bias: tensor<32xf32> {nn.role = "parameter", nn.init = "zeros", dist.layout = #dist.layout<[[]]>, dist.whole = [32], dist.bucket = 1},
      %down.weight: tensor<16x32xf32> {nn.role = "parameter", nn.init = "xavier(1.0)", dist.layout = #dist.layout<[[], []]>, dist.whole = [16, 32], dist.bucket = 1},
      %down.bias: tensor<16xf32> {nn.role = "parameter", nn.init = "zeros", dist.layout = #dist.layout<[[]]>, dist.whole = [16], dist.bucket = 1},
      %drop.key: tensor<i32> {nn.role = "buffer", nn.init = "uniform(0, 1073741824)", dist.layout = #dist.layout<[]>, dist.whole = []},
      %head.weight: tensor<12x16xf32> {nn.role = "parameter", nn.init = "xavier(1.0)", dist.layout = #dist.layout<[[], []]>, dist.whole = [12, 16], dist.bucket = 1},
      %head.bias: tensor<12xf32> {nn.role = "parameter", nn.init = "zeros", dist.layout = #dist.layout<[[]]>, dist.whole = [12], dist.bucket = 1}
  ) -> (
      tensor<f32> {dist.layout = #dist.layout<[]>, dist.whole = []},
      tensor<i32> {nn.updates = 16, dist.layout = #dist.layout<[]>, dist.whole = []},
      tensor<12x16xf32> {nn.updates = 2, dist.layout = #dist.layout<[[], []]>, dist.whole = [12, 16]},
      tensor<16xf32> {nn.updates = 3, dist.layout = #dist.layout<[[]]>, dist.whole = [16]},
      tensor<16xf32> {nn.updates = 4, dist.layout = #dist.layout<[[]]>, dist.whole = [16]},
      tensor<16x16xf32> {nn.updates = 5, dist.layout = #dist.layout<[[], []]>, dist.whole = [16, 16]},
      tensor<16xf32> {nn.updates = 6, dist.layout = #dist.layout<[[]]>, dist.whole = [16]},
      tensor<16x16xf32> {nn.updates = 7, dist.layout = #dist.layout<[[], []]>, dist.whole = [16, 16]},
      tensor<16xf32> {nn.updates = 8, dist.layout = #dist.layout<[[]]>, dist.whole = [16]},
      tensor<16x16xf32> {nn.updates = 9, dist.layout = #dist.layout<[[], []]>, dist.whole = [16, 16]},
      tensor<16xf32> {nn.updates = 10, dist.layout = #dist.layout<[[]]>, dist.whole = [16]},
      tensor<1x4x6x6xf32> {nn.updates = 11, dist.layout = #dist.layout<[[], [], [], []]>, dist.whole = [1, 4, 6, 6]},
      tensor<32x16xf32> {nn.updates = 12, dist.layout = #dist.layout<[[], []]>, dist.whole = [32, 16]},
      tensor<32xf32> {nn.updates = 13, dist.layout = #dist.layout<[[]]>, dist.whole = [32]},
      tensor<16x32xf32> {nn.updates = 14, dist.layout = #dist.layout<[[], []]>, dist.whole = [16, 32]},
      tensor<16xf32> {nn.updates = 15, dist.layout = #dist.layout<[[]]>, dist.whole = [16]},
      tensor<12x16xf32> {nn.updates = 17, dist.layout = #dist.layout<[[], []]>, dist.whole = [12, 16]},
      tensor<12xf32> {nn.updates = 18, dist.layout = #dist.layout<[[]]>, dist.whole = [12]}
  ) {
    %tokens_1 = nn.gather %tokens.weight, %tokens dims [0] : (tensor<12x16xf32>, tensor<2x6xi32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$0 = nn.reduce_sum %tokens_1 axes [2] keep_dims true : (tensor<2x6x16xf32>) -> tensor<2x6x1xf32>
    %0 = nn.constant value 16.0 : () -> tensor<f32>
    %norm.layer_norm$2 = nn.div %norm.layer_norm$0, %0 : (tensor<2x6x1xf32>, tensor<f32>) -> tensor<2x6x1xf32>
    %norm.layer_norm$3 = nn.sub %tokens_1, %norm.layer_norm$2 : (tensor<2x6x16xf32>, tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$4 = nn.mul %norm.layer_norm$3, %norm.layer_norm$3 : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$5 = nn.reduce_sum %norm.layer_norm$4 axes [2] keep_dims true : (tensor<2x6x16xf32>) -> tensor<2x6x1xf32>
    %norm.layer_norm$6 = nn.div %norm.layer_norm$5, %0 : (tensor<2x6x1xf32>, tensor<f32>) -> tensor<2x6x1xf32>
    %1 = nn.constant value 1.0e-05 : () -> tensor<f32>
    %norm.layer_norm$8 = nn.add %norm.layer_norm$6, %1 : (tensor<2x6x1xf32>, tensor<f32>) -> tensor<2x6x1xf32>
    %norm.layer_norm$9 = nn.rsqrt %norm.layer_norm$8 : (tensor<2x6x1xf32>) -> tensor<2x6x1xf32>
    %norm.layer_norm$10 = nn.mul %norm.layer_norm$3, %norm.layer_norm$9 : (tensor<2x6x16xf32>, tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %norm.mul = nn.mul %norm.layer_norm$10, %norm.gamma : (tensor<2x6x16xf32>, tensor<16xf32>) -> tensor<2x6x16xf32>
    %norm.add = nn.add %norm.mul, %norm.beta : (tensor<2x6x16xf32>, tensor<16xf32>) -> tensor<2x6x16xf32>
    %query.matmul = nn.matmul %norm.add, %query.weight transpose_b true : (tensor<2x6x16xf32>, tensor<16x16xf32>) -> tensor<2x6x16xf32>
    %query.add = nn.add %query.matmul, %query.bias : (tensor<2x6x16xf32>, tensor<16xf32>) -> tensor<2x6x16xf32>
    %reshape_0 = nn.reshape %query.add : (tensor<2x6x16xf32>) -> tensor<2x6x4x4xf32>
    %transpose_0 = nn.transpose %reshape_0 perm [0, 2, 1, 3] : (tensor<2x6x4x4xf32>) -> tensor<2x4x6x4xf32>
    %key.matmul = nn.matmul %norm.add, %key.weight transpose_b true : (tensor<2x6x16xf32>, tensor<16x16xf32>) -> tensor<2x6x16xf32>
    %key.add = nn.add %key.matmul, %key.bias : (tensor<2x6x16xf32>, tensor<16xf32>) -> tensor<2x6x16xf32>
    %reshape_1 = nn.reshape %key.add : (tensor<2x6x16xf32>) -> tensor<2x6x4x4xf32>
    %transpose_1 = nn.transpose %reshape_1 perm [0, 2, 1, 3] : (tensor<2x6x4x4xf32>) -> tensor<2x4x6x4xf32>
    %value.matmul = nn.matmul %norm.add, %value.weight transpose_b true : (tensor<2x6x16xf32>, tensor<16x16xf32>) -> tensor<2x6x16xf32>
    %value.add = nn.add %value.matmul, %value.bias : (tensor<2x6x16xf32>, tensor<16xf32>) -> tensor<2x6x16xf32>
    %reshape_2 = nn.reshape %value.add : (tensor<2x6x16xf32>) -> tensor<2x6x4x4xf32>
    %transpose_2 = nn.transpose %reshape_2 perm [0, 2, 1, 3] : (tensor<2x6x4x4xf32>) -> tensor<2x4x6x4xf32>
    %attention_0 = nn.attention %transpose_0, %transpose_1, %transpose_2 scale 0.5 causal true : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>) -> tensor<2x4x6x4xf32>
    %attention_1 = nn.attention %transpose_0, %transpose_1, %transpose_2, %bias scale 0.5 : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<1x4x6x6xf32>) -> tensor<2x4x6x4xf32>
    %add_4 = nn.add %attention_0, %attention_1 : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>) -> tensor<2x4x6x4xf32>
    %transpose_3 = nn.transpose %add_4 perm [0, 2, 1, 3] : (tensor<2x4x6x4xf32>) -> tensor<2x6x4x4xf32>
    %reshape_3 = nn.reshape %transpose_3 : (tensor<2x6x4x4xf32>) -> tensor<2x6x16xf32>
    %add_5 = nn.add %tokens_1, %reshape_3 : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %rms_norm_0$0 = nn.mul %add_5, %add_5 : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %rms_norm_0$1 = nn.reduce_sum %rms_norm_0$0 axes [2] keep_dims true : (tensor<2x6x16xf32>) -> tensor<2x6x1xf32>
    %rms_norm_0$3 = nn.div %rms_norm_0$1, %0 : (tensor<2x6x1xf32>, tensor<f32>) -> tensor<2x6x1xf32>
    %rms_norm_0$5 = nn.add %rms_norm_0$3, %1 : (tensor<2x6x1xf32>, tensor<f32>) -> tensor<2x6x1xf32>
    %rms_norm_0$6 = nn.rsqrt %rms_norm_0$5 : (tensor<2x6x1xf32>) -> tensor<2x6x1xf32>
    %rms_norm_0$7 = nn.mul %add_5, %rms_norm_0$6 : (tensor<2x6x16xf32>, tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %up.matmul = nn.matmul %rms_norm_0$7, %up.weight transpose_b true : (tensor<2x6x16xf32>, tensor<32x16xf32>) -> tensor<2x6x32xf32>
    %up.add = nn.add %up.matmul, %up.bias : (tensor<2x6x32xf32>, tensor<32xf32>) -> tensor<2x6x32xf32>
    %gelu_0 = nn.gelu %up.add : (tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_1 = nn.gelu %up.add approximate true : (tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %sigmoid_0 = nn.sigmoid %up.add : (tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %mul_1 = nn.mul %gelu_1, %sigmoid_0 : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %add_7 = nn.add %gelu_0, %mul_1 : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %relu_0 = nn.relu %add_7 : (tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %down.matmul = nn.matmul %relu_0, %down.weight transpose_b true : (tensor<2x6x32xf32>, tensor<16x32xf32>) -> tensor<2x6x16xf32>
    %down.add = nn.add %down.matmul, %down.bias : (tensor<2x6x16xf32>, tensor<16xf32>) -> tensor<2x6x16xf32>
    %drop$1 = nn.cast %drop.key : (tensor<i32>) -> tensor<ui32>
    %2 = nn.constant value 1 : () -> tensor<ui32>
    %drop$7 = nn.add %drop$1, %2 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %3 = nn.constant value 2654435769 : () -> tensor<ui32>
    %drop$9 = nn.mul %drop$7, %3 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %4 = nn.constant value 0 : () -> tensor<ui32>
    %drop$10 = nn.add %4, %drop$9 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %5 = nn.constant value 16 : () -> tensor<ui32>
    %drop$12 = nn.shift_right %drop$10, %5 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$13 = nn.bit_xor %drop$10, %drop$12 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %6 = nn.constant value 2246822507 : () -> tensor<ui32>
    %drop$15 = nn.mul %drop$13, %6 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %7 = nn.constant value 13 : () -> tensor<ui32>
    %drop$17 = nn.shift_right %drop$15, %7 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$18 = nn.bit_xor %drop$15, %drop$17 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %8 = nn.constant value 3266489909 : () -> tensor<ui32>
    %drop$20 = nn.mul %drop$18, %8 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$21 = nn.shift_right %drop$20, %5 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$22 = nn.bit_xor %drop$20, %drop$21 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %9 = nn.constant value 33 : () -> tensor<ui32>
    %drop$23 = nn.add %9, %2 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$24 = nn.mul %drop$23, %3 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$25 = nn.add %drop$22, %drop$24 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$26 = nn.shift_right %drop$25, %5 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$27 = nn.bit_xor %drop$25, %drop$26 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$28 = nn.mul %drop$27, %6 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$29 = nn.shift_right %drop$28, %7 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$30 = nn.bit_xor %drop$28, %drop$29 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$31 = nn.mul %drop$30, %8 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$32 = nn.shift_right %drop$31, %5 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %drop$33 = nn.bit_xor %drop$31, %drop$32 : (tensor<ui32>, tensor<ui32>) -> tensor<ui32>
    %10 = nn.iota dim 0 : () -> tensor<2x1x1xi32>
    %11 = dist.offset over [4:1] step 2 : () -> tensor<i32>
    %12 = nn.add %10, %11 : (tensor<2x1x1xi32>, tensor<i32>) -> tensor<2x1x1xi32>
    %13 = nn.cast %12 : (tensor<2x1x1xi32>) -> tensor<2x1x1xui32>
    %drop$34 = nn.add %13, %2 : (tensor<2x1x1xui32>, tensor<ui32>) -> tensor<2x1x1xui32>
    %drop$35 = nn.mul %drop$34, %3 : (tensor<2x1x1xui32>, tensor<ui32>) -> tensor<2x1x1xui32>
    %drop$36 = nn.add %drop$33, %drop$35 : (tensor<ui32>, tensor<2x1x1xui32>) -> tensor<2x1x1xui32>
    %drop$37 = nn.shift_right %drop$36, %5 : (tensor<2x1x1xui32>, tensor<ui32>) -> tensor<2x1x1xui32>
    %drop$38 = nn.bit_xor %drop$36, %drop$37 : (tensor<2x1x1xui32>, tensor<2x1x1xui32>) -> tensor<2x1x1xui32>
    %drop$39 = nn.mul %drop$38, %6 : (tensor<2x1x1xui32>, tensor<ui32>) -> tensor<2x1x1xui32>
    %drop$40 = nn.shift_right %drop$39, %7 : (tensor<2x1x1xui32>, tensor<ui32>) -> tensor<2x1x1xui32>
    %drop$41 = nn.bit_xor %drop$39, %drop$40 : (tensor<2x1x1xui32>, tensor<2x1x1xui32>) -> tensor<2x1x1xui32>
    %drop$42 = nn.mul %drop$41, %8 : (tensor<2x1x1xui32>, tensor<ui32>) -> tensor<2x1x1xui32>
    %drop$43 = nn.shift_right %drop$42, %5 : (tensor<2x1x1xui32>, tensor<ui32>) -> tensor<2x1x1xui32>
    %drop$44 = nn.bit_xor %drop$42, %drop$43 : (tensor<2x1x1xui32>, tensor<2x1x1xui32>) -> tensor<2x1x1xui32>
    %14 = nn.iota dim 1 : () -> tensor<1x6x1xui32>
    %drop$45 = nn.add %14, %2 : (tensor<1x6x1xui32>, tensor<ui32>) -> tensor<1x6x1xui32>
    %drop$46 = nn.mul %drop$45, %3 : (tensor<1x6x1xui32>, tensor<ui32>) -> tensor<1x6x1xui32>
    %drop$47 = nn.add %drop$44, %drop$46 : (tensor<2x1x1xui32>, tensor<1x6x1xui32>) -> tensor<2x6x1xui32>
    %drop$48 = nn.shift_right %drop$47, %5 : (tensor<2x6x1xui32>, tensor<ui32>) -> tensor<2x6x1xui32>
    %drop$49 = nn.bit_xor %drop$47, %drop$48 : (tensor<2x6x1xui32>, tensor<2x6x1xui32>) -> tensor<2x6x1xui32>
    %drop$50 = nn.mul %drop$49, %6 : (tensor<2x6x1xui32>, tensor<ui32>) -> tensor<2x6x1xui32>
    %drop$51 = nn.shift_right %drop$50, %7 : (tensor<2x6x1xui32>, tensor<ui32>) -> tensor<2x6x1xui32>
    %drop$52 = nn.bit_xor %drop$50, %drop$51 : (tensor<2x6x1xui32>, tensor<2x6x1xui32>) -> tensor<2x6x1xui32>
    %drop$53 = nn.mul %drop$52, %8 : (tensor<2x6x1xui32>, tensor<ui32>) -> tensor<2x6x1xui32>
    %drop$54 = nn.shift_right %drop$53, %5 : (tensor<2x6x1xui32>, tensor<ui32>) -> tensor<2x6x1xui32>
    %drop$55 = nn.bit_xor %drop$53, %drop$54 : (tensor<2x6x1xui32>, tensor<2x6x1xui32>) -> tensor<2x6x1xui32>
    %15 = nn.iota dim 2 : () -> tensor<1x1x16xui32>
    %drop$56 = nn.add %15, %2 : (tensor<1x1x16xui32>, tensor<ui32>) -> tensor<1x1x16xui32>
    %drop$57 = nn.mul %drop$56, %3 : (tensor<1x1x16xui32>, tensor<ui32>) -> tensor<1x1x16xui32>
    %drop$58 = nn.add %drop$55, %drop$57 : (tensor<2x6x1xui32>, tensor<1x1x16xui32>) -> tensor<2x6x16xui32>
    %drop$59 = nn.shift_right %drop$58, %5 : (tensor<2x6x16xui32>, tensor<ui32>) -> tensor<2x6x16xui32>
    %drop$60 = nn.bit_xor %drop$58, %drop$59 : (tensor<2x6x16xui32>, tensor<2x6x16xui32>) -> tensor<2x6x16xui32>
    %drop$61 = nn.mul %drop$60, %6 : (tensor<2x6x16xui32>, tensor<ui32>) -> tensor<2x6x16xui32>
    %drop$62 = nn.shift_right %drop$61, %7 : (tensor<2x6x16xui32>, tensor<ui32>) -> tensor<2x6x16xui32>
    %drop$63 = nn.bit_xor %drop$61, %drop$62 : (tensor<2x6x16xui32>, tensor<2x6x16xui32>) -> tensor<2x6x16xui32>
    %drop$64 = nn.mul %drop$63, %8 : (tensor<2x6x16xui32>, tensor<ui32>) -> tensor<2x6x16xui32>
    %drop$65 = nn.shift_right %drop$64, %5 : (tensor<2x6x16xui32>, tensor<ui32>) -> tensor<2x6x16xui32>
    %drop$66 = nn.bit_xor %drop$64, %drop$65 : (tensor<2x6x16xui32>, tensor<2x6x16xui32>) -> tensor<2x6x16xui32>
    %16 = nn.constant value 1073741824 : () -> tensor<ui32>
    %drop$68 = nn.compare %drop$66, %16 test ge : (tensor<2x6x16xui32>, tensor<ui32>) -> tensor<2x6x16xi1>
    %17 = nn.constant value 1.3333334 : () -> tensor<f32>
    %drop$70 = nn.mul %down.add, %17 : (tensor<2x6x16xf32>, tensor<f32>) -> tensor<2x6x16xf32>
    %18 = nn.constant value 0.0 : () -> tensor<f32>
    %drop$72 = nn.select %drop$68, %drop$70, %18 : (tensor<2x6x16xi1>, tensor<2x6x16xf32>, tensor<f32>) -> tensor<2x6x16xf32>
    %19 = nn.constant value 1 : () -> tensor<i32>
    %drop$74 = nn.add %drop.key, %19 : (tensor<i32>, tensor<i32>) -> tensor<i32>
    %add_9 = nn.add %add_5, %drop$72 : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %tanh_0 = nn.tanh %add_9 : (tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %softmax_0$0 = nn.reduce_max %tanh_0 axes [2] keep_dims true : (tensor<2x6x16xf32>) -> tensor<2x6x1xf32>
    %softmax_0$1 = nn.stop_gradient %softmax_0$0 : (tensor<2x6x1xf32>) -> tensor<2x6x1xf32>
    %softmax_0$2 = nn.sub %tanh_0, %softmax_0$1 : (tensor<2x6x16xf32>, tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %softmax_0$3 = nn.exp %softmax_0$2 : (tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %softmax_0$4 = nn.reduce_sum %softmax_0$3 axes [2] keep_dims true : (tensor<2x6x16xf32>) -> tensor<2x6x1xf32>
    %softmax_0$5 = nn.div %softmax_0$3, %softmax_0$4 : (tensor<2x6x16xf32>, tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %mul_2 = nn.mul %add_9, %softmax_0$5 : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %head.matmul = nn.matmul %mul_2, %head.weight transpose_b true : (tensor<2x6x16xf32>, tensor<12x16xf32>) -> tensor<2x6x12xf32>
    %head.add = nn.add %head.matmul, %head.bias : (tensor<2x6x12xf32>, tensor<12xf32>) -> tensor<2x6x12xf32>
    %reshape_4 = nn.reshape %head.add : (tensor<2x6x12xf32>) -> tensor<12x12xf32>
    %reshape_5 = nn.reshape %labels : (tensor<2x6xi32>) -> tensor<12xi32>
    %one_hot_0$0 = nn.reshape %reshape_5 : (tensor<12xi32>) -> tensor<12x1xi32>
    %20 = nn.iota dim 0 : () -> tensor<12xi32>
    %one_hot_0$2 = nn.compare %one_hot_0$0, %20 test eq : (tensor<12x1xi32>, tensor<12xi32>) -> tensor<12x12xi1>
    %21 = nn.constant value 1.0 : () -> tensor<f32>
    %one_hot_0$3 = nn.select %one_hot_0$2, %21, %18 : (tensor<12x12xi1>, tensor<f32>, tensor<f32>) -> tensor<12x12xf32>
    %softmax_cross_entropy_0$0 = nn.reduce_max %reshape_4 axes [1] keep_dims true : (tensor<12x12xf32>) -> tensor<12x1xf32>
    %softmax_cross_entropy_0$1 = nn.stop_gradient %softmax_cross_entropy_0$0 : (tensor<12x1xf32>) -> tensor<12x1xf32>
    %softmax_cross_entropy_0$2 = nn.sub %reshape_4, %softmax_cross_entropy_0$1 : (tensor<12x12xf32>, tensor<12x1xf32>) -> tensor<12x12xf32>
    %softmax_cross_entropy_0$3 = nn.exp %softmax_cross_entropy_0$2 : (tensor<12x12xf32>) -> tensor<12x12xf32>
    %softmax_cross_entropy_0$4 = nn.reduce_sum %softmax_cross_entropy_0$3 axes [1] keep_dims true : (tensor<12x12xf32>) -> tensor<12x1xf32>
    %softmax_cross_entropy_0$5 = nn.log %softmax_cross_entropy_0$4 : (tensor<12x1xf32>) -> tensor<12x1xf32>
    %softmax_cross_entropy_0$6 = nn.sub %softmax_cross_entropy_0$2, %softmax_cross_entropy_0$5 : (tensor<12x12xf32>, tensor<12x1xf32>) -> tensor<12x12xf32>
    %softmax_cross_entropy_0$7 = nn.mul %one_hot_0$3, %softmax_cross_entropy_0$6 : (tensor<12x12xf32>, tensor<12x12xf32>) -> tensor<12x12xf32>
    %softmax_cross_entropy_0$8 = nn.reduce_sum %softmax_cross_entropy_0$7 axes [1] : (tensor<12x12xf32>) -> tensor<12xf32>
    %softmax_cross_entropy_0$9 = nn.neg %softmax_cross_entropy_0$8 : (tensor<12xf32>) -> tensor<12xf32>
    %reduce_mean_0$0 = nn.reduce_sum %softmax_cross_entropy_0$9 axes [0] pending [4:1] : (tensor<12xf32>) -> tensor<f32>
    %22 = dist.all_reduce %reduce_mean_0$0 over [4:1] reason "reduce_mean_0$0 to reduce_mean_0$2" : (tensor<f32>) -> tensor<f32>
    %23 = nn.constant value 48.0 : () -> tensor<f32>
    %reduce_mean_0$2 = nn.div %22, %23 : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %reduce_mean_0$2$grad = nn.div %21, %23 phase backward : (tensor<f32>, tensor<f32>) -> tensor<f32>
    %reduce_mean_0$0$grad = nn.broadcast %reduce_mean_0$2$grad dims [] phase backward : (tensor<f32>) -> tensor<12xf32>
    %softmax_cross_entropy_0$9$grad = nn.neg %reduce_mean_0$0$grad phase backward : (tensor<12xf32>) -> tensor<12xf32>
    %softmax_cross_entropy_0$8$grad = nn.broadcast %softmax_cross_entropy_0$9$grad dims [0] phase backward : (tensor<12xf32>) -> tensor<12x12xf32>
    %softmax_cross_entropy_0$7$grad = nn.mul %softmax_cross_entropy_0$8$grad, %one_hot_0$3 phase backward : (tensor<12x12xf32>, tensor<12x12xf32>) -> tensor<12x12xf32>
    %softmax_cross_entropy_0$6$grad$0 = nn.neg %softmax_cross_entropy_0$7$grad phase backward : (tensor<12x12xf32>) -> tensor<12x12xf32>
    %softmax_cross_entropy_0$6$grad$1 = nn.reduce_sum %softmax_cross_entropy_0$6$grad$0 axes [1] phase backward : (tensor<12x12xf32>) -> tensor<12xf32>
    %softmax_cross_entropy_0$6$grad$2 = nn.reshape %softmax_cross_entropy_0$6$grad$1 phase backward : (tensor<12xf32>) -> tensor<12x1xf32>
    %softmax_cross_entropy_0$5$grad = nn.div %softmax_cross_entropy_0$6$grad$2, %softmax_cross_entropy_0$4 phase backward : (tensor<12x1xf32>, tensor<12x1xf32>) -> tensor<12x1xf32>
    %softmax_cross_entropy_0$4$grad = nn.broadcast %softmax_cross_entropy_0$5$grad dims [0, 1] phase backward : (tensor<12x1xf32>) -> tensor<12x12xf32>
    %softmax_cross_entropy_0$3$grad = nn.mul %softmax_cross_entropy_0$4$grad, %softmax_cross_entropy_0$3 phase backward : (tensor<12x12xf32>, tensor<12x12xf32>) -> tensor<12x12xf32>
    %softmax_cross_entropy_0$2$grad.sum1 = nn.add %softmax_cross_entropy_0$7$grad, %softmax_cross_entropy_0$3$grad phase backward : (tensor<12x12xf32>, tensor<12x12xf32>) -> tensor<12x12xf32>
    %reshape_4$grad = nn.reshape %softmax_cross_entropy_0$2$grad.sum1 phase backward : (tensor<12x12xf32>) -> tensor<2x6x12xf32>
    %head.add$grad = nn.reduce_sum %reshape_4$grad axes [0, 1] phase backward pending [4:1] : (tensor<2x6x12xf32>) -> tensor<12xf32>
    %head.matmul$grad$0 = nn.dot %reshape_4$grad, %head.weight contract [[2, 0]] phase backward : (tensor<2x6x12xf32>, tensor<12x16xf32>) -> tensor<2x6x16xf32>
    %head.matmul$grad$1 = nn.dot %reshape_4$grad, %mul_2 contract [[0, 0], [1, 1]] phase backward pending [4:1] : (tensor<2x6x12xf32>, tensor<2x6x16xf32>) -> tensor<12x16xf32>
    %mul_2$grad$0 = nn.mul %head.matmul$grad$0, %softmax_0$5 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %mul_2$grad$1 = nn.mul %head.matmul$grad$0, %add_9 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %softmax_0$5$grad$0 = nn.div %mul_2$grad$1, %softmax_0$4 phase backward : (tensor<2x6x16xf32>, tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %softmax_0$5$grad$1 = nn.mul %mul_2$grad$1, %softmax_0$5 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %softmax_0$5$grad$2 = nn.div %softmax_0$5$grad$1, %softmax_0$4 phase backward : (tensor<2x6x16xf32>, tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %softmax_0$5$grad$3 = nn.neg %softmax_0$5$grad$2 phase backward : (tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %softmax_0$5$grad$4 = nn.reduce_sum %softmax_0$5$grad$3 axes [2] phase backward : (tensor<2x6x16xf32>) -> tensor<2x6xf32>
    %softmax_0$5$grad$5 = nn.reshape %softmax_0$5$grad$4 phase backward : (tensor<2x6xf32>) -> tensor<2x6x1xf32>
    %softmax_0$4$grad = nn.broadcast %softmax_0$5$grad$5 dims [0, 1, 2] phase backward : (tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %softmax_0$3$grad.sum1 = nn.add %softmax_0$5$grad$0, %softmax_0$4$grad phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %softmax_0$3$grad = nn.mul %softmax_0$3$grad.sum1, %softmax_0$3 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %tanh_0$grad$0 = nn.mul %tanh_0, %tanh_0 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %tanh_0$grad$2 = nn.sub %21, %tanh_0$grad$0 phase backward : (tensor<f32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %tanh_0$grad$3 = nn.mul %softmax_0$3$grad, %tanh_0$grad$2 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %add_9$grad.sum1 = nn.add %mul_2$grad$0, %tanh_0$grad$3 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %drop$72$grad = nn.select %drop$68, %add_9$grad.sum1, %18 phase backward : (tensor<2x6x16xi1>, tensor<2x6x16xf32>, tensor<f32>) -> tensor<2x6x16xf32>
    %drop$70$grad = nn.mul %drop$72$grad, %17 phase backward : (tensor<2x6x16xf32>, tensor<f32>) -> tensor<2x6x16xf32>
    %down.add$grad = nn.reduce_sum %drop$70$grad axes [0, 1] phase backward pending [4:1] : (tensor<2x6x16xf32>) -> tensor<16xf32>
    %down.matmul$grad$0 = nn.dot %drop$70$grad, %down.weight contract [[2, 0]] phase backward : (tensor<2x6x16xf32>, tensor<16x32xf32>) -> tensor<2x6x32xf32>
    %down.matmul$grad$1 = nn.dot %drop$70$grad, %relu_0 contract [[0, 0], [1, 1]] phase backward pending [4:1] : (tensor<2x6x16xf32>, tensor<2x6x32xf32>) -> tensor<16x32xf32>
    %relu_0$grad$1 = nn.compare %relu_0, %18 test gt phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xi1>
    %relu_0$grad$2 = nn.select %relu_0$grad$1, %down.matmul$grad$0, %18 phase backward : (tensor<2x6x32xi1>, tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %mul_1$grad$0 = nn.mul %relu_0$grad$2, %sigmoid_0 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %mul_1$grad$1 = nn.mul %relu_0$grad$2, %gelu_1 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %sigmoid_0$grad$1 = nn.sub %21, %sigmoid_0 phase backward : (tensor<f32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %sigmoid_0$grad$2 = nn.mul %sigmoid_0, %sigmoid_0$grad$1 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %sigmoid_0$grad$3 = nn.mul %mul_1$grad$1, %sigmoid_0$grad$2 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$0 = nn.mul %up.add, %up.add phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %24 = nn.constant value 0.035677407 : () -> tensor<f32>
    %gelu_1$grad$2 = nn.mul %gelu_1$grad$0, %24 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %25 = nn.constant value 0.7978846 : () -> tensor<f32>
    %gelu_1$grad$4 = nn.add %gelu_1$grad$2, %25 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$5 = nn.mul %up.add, %gelu_1$grad$4 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$6 = nn.tanh %gelu_1$grad$5 phase backward : (tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %26 = nn.constant value 0.107032225 : () -> tensor<f32>
    %gelu_1$grad$8 = nn.mul %gelu_1$grad$0, %26 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$9 = nn.add %gelu_1$grad$8, %25 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$10 = nn.mul %gelu_1$grad$6, %gelu_1$grad$6 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$12 = nn.sub %21, %gelu_1$grad$10 phase backward : (tensor<f32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$13 = nn.mul %gelu_1$grad$12, %gelu_1$grad$9 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$14 = nn.add %gelu_1$grad$6, %21 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$15 = nn.mul %up.add, %gelu_1$grad$13 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$16 = nn.add %gelu_1$grad$14, %gelu_1$grad$15 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %27 = nn.constant value 0.5 : () -> tensor<f32>
    %gelu_1$grad$18 = nn.mul %gelu_1$grad$16, %27 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %gelu_1$grad$19 = nn.mul %mul_1$grad$0, %gelu_1$grad$18 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %up.add$grad.sum1 = nn.add %sigmoid_0$grad$3, %gelu_1$grad$19 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %28 = nn.constant value 0.70710677 : () -> tensor<f32>
    %gelu_0$grad$1 = nn.mul %up.add, %28 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %gelu_0$grad$2 = nn.erf %gelu_0$grad$1 phase backward : (tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_0$grad$3 = nn.mul %up.add, %up.add phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %29 = nn.constant value -0.5 : () -> tensor<f32>
    %gelu_0$grad$5 = nn.mul %gelu_0$grad$3, %29 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %gelu_0$grad$6 = nn.exp %gelu_0$grad$5 phase backward : (tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_0$grad$8 = nn.mul %gelu_0$grad$6, %25 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %gelu_0$grad$10 = nn.add %gelu_0$grad$2, %21 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %gelu_0$grad$11 = nn.mul %up.add, %gelu_0$grad$8 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_0$grad$12 = nn.add %gelu_0$grad$10, %gelu_0$grad$11 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %gelu_0$grad$14 = nn.mul %gelu_0$grad$12, %27 phase backward : (tensor<2x6x32xf32>, tensor<f32>) -> tensor<2x6x32xf32>
    %gelu_0$grad$15 = nn.mul %relu_0$grad$2, %gelu_0$grad$14 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %up.add$grad.sum2 = nn.add %up.add$grad.sum1, %gelu_0$grad$15 phase backward : (tensor<2x6x32xf32>, tensor<2x6x32xf32>) -> tensor<2x6x32xf32>
    %up.add$grad = nn.reduce_sum %up.add$grad.sum2 axes [0, 1] phase backward pending [4:1] : (tensor<2x6x32xf32>) -> tensor<32xf32>
    %up.matmul$grad$0 = nn.dot %up.add$grad.sum2, %up.weight contract [[2, 0]] phase backward : (tensor<2x6x32xf32>, tensor<32x16xf32>) -> tensor<2x6x16xf32>
    %up.matmul$grad$1 = nn.dot %up.add$grad.sum2, %rms_norm_0$7 contract [[0, 0], [1, 1]] phase backward pending [4:1] : (tensor<2x6x32xf32>, tensor<2x6x16xf32>) -> tensor<32x16xf32>
    %rms_norm_0$7$grad$0 = nn.mul %up.matmul$grad$0, %rms_norm_0$6 phase backward : (tensor<2x6x16xf32>, tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %rms_norm_0$7$grad$1 = nn.mul %up.matmul$grad$0, %add_5 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %rms_norm_0$7$grad$2 = nn.reduce_sum %rms_norm_0$7$grad$1 axes [2] phase backward : (tensor<2x6x16xf32>) -> tensor<2x6xf32>
    %rms_norm_0$7$grad$3 = nn.reshape %rms_norm_0$7$grad$2 phase backward : (tensor<2x6xf32>) -> tensor<2x6x1xf32>
    %add_5$grad.sum1 = nn.add %add_9$grad.sum1, %rms_norm_0$7$grad$0 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %rms_norm_0$6$grad$0 = nn.div %rms_norm_0$6, %rms_norm_0$5 phase backward : (tensor<2x6x1xf32>, tensor<2x6x1xf32>) -> tensor<2x6x1xf32>
    %rms_norm_0$6$grad$2 = nn.mul %rms_norm_0$6$grad$0, %29 phase backward : (tensor<2x6x1xf32>, tensor<f32>) -> tensor<2x6x1xf32>
    %rms_norm_0$6$grad$3 = nn.mul %rms_norm_0$7$grad$3, %rms_norm_0$6$grad$2 phase backward : (tensor<2x6x1xf32>, tensor<2x6x1xf32>) -> tensor<2x6x1xf32>
    %rms_norm_0$3$grad = nn.div %rms_norm_0$6$grad$3, %0 phase backward : (tensor<2x6x1xf32>, tensor<f32>) -> tensor<2x6x1xf32>
    %rms_norm_0$1$grad = nn.broadcast %rms_norm_0$3$grad dims [0, 1, 2] phase backward : (tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %rms_norm_0$0$grad$0 = nn.mul %rms_norm_0$1$grad, %add_5 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %rms_norm_0$0$grad$1 = nn.mul %rms_norm_0$1$grad, %add_5 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %add_5$grad.sum2 = nn.add %add_5$grad.sum1, %rms_norm_0$0$grad$0 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %add_5$grad.sum3 = nn.add %add_5$grad.sum2, %rms_norm_0$0$grad$1 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %reshape_3$grad = nn.reshape %add_5$grad.sum3 phase backward : (tensor<2x6x16xf32>) -> tensor<2x6x4x4xf32>
    %transpose_3$grad = nn.transpose %reshape_3$grad perm [0, 2, 1, 3] phase backward : (tensor<2x6x4x4xf32>) -> tensor<2x4x6x4xf32>
    %attention_1$grad$0 = nn.attention_gradient %transpose_3$grad, %transpose_0, %transpose_1, %transpose_2, %bias of query scale 0.5 phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<1x4x6x6xf32>) -> tensor<2x4x6x4xf32>
    %attention_1$grad$1 = nn.attention_gradient %transpose_3$grad, %transpose_0, %transpose_1, %transpose_2, %bias of key scale 0.5 phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<1x4x6x6xf32>) -> tensor<2x4x6x4xf32>
    %attention_1$grad$2 = nn.attention_gradient %transpose_3$grad, %transpose_0, %transpose_1, %transpose_2, %bias of value scale 0.5 phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<1x4x6x6xf32>) -> tensor<2x4x6x4xf32>
    %attention_1$grad$3 = nn.matmul %transpose_0, %transpose_1 transpose_b true phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>) -> tensor<2x4x6x6xf32>
    %attention_1$grad$5 = nn.mul %attention_1$grad$3, %27 phase backward : (tensor<2x4x6x6xf32>, tensor<f32>) -> tensor<2x4x6x6xf32>
    %attention_1$grad$6 = nn.add %attention_1$grad$5, %bias phase backward : (tensor<2x4x6x6xf32>, tensor<1x4x6x6xf32>) -> tensor<2x4x6x6xf32>
    %attention_1$grad$7 = nn.reduce_max %attention_1$grad$6 axes [3] keep_dims true phase backward : (tensor<2x4x6x6xf32>) -> tensor<2x4x6x1xf32>
    %30 = nn.constant value -inf : () -> tensor<f32>
    %attention_1$grad$9 = nn.compare %attention_1$grad$7, %30 test eq phase backward : (tensor<2x4x6x1xf32>, tensor<f32>) -> tensor<2x4x6x1xi1>
    %attention_1$grad$11 = nn.select %attention_1$grad$9, %18, %attention_1$grad$7 phase backward : (tensor<2x4x6x1xi1>, tensor<f32>, tensor<2x4x6x1xf32>) -> tensor<2x4x6x1xf32>
    %attention_1$grad$12 = nn.sub %attention_1$grad$6, %attention_1$grad$11 phase backward : (tensor<2x4x6x6xf32>, tensor<2x4x6x1xf32>) -> tensor<2x4x6x6xf32>
    %attention_1$grad$13 = nn.exp %attention_1$grad$12 phase backward : (tensor<2x4x6x6xf32>) -> tensor<2x4x6x6xf32>
    %attention_1$grad$14 = nn.reduce_sum %attention_1$grad$13 axes [3] keep_dims true phase backward : (tensor<2x4x6x6xf32>) -> tensor<2x4x6x1xf32>
    %attention_1$grad$16 = nn.select %attention_1$grad$9, %21, %attention_1$grad$14 phase backward : (tensor<2x4x6x1xi1>, tensor<f32>, tensor<2x4x6x1xf32>) -> tensor<2x4x6x1xf32>
    %attention_1$grad$17 = nn.div %attention_1$grad$13, %attention_1$grad$16 phase backward : (tensor<2x4x6x6xf32>, tensor<2x4x6x1xf32>) -> tensor<2x4x6x6xf32>
    %attention_1$grad$18 = nn.matmul %transpose_3$grad, %transpose_2 transpose_b true phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>) -> tensor<2x4x6x6xf32>
    %attention_1$grad$19 = nn.mul %attention_1$grad$18, %attention_1$grad$17 phase backward : (tensor<2x4x6x6xf32>, tensor<2x4x6x6xf32>) -> tensor<2x4x6x6xf32>
    %attention_1$grad$20 = nn.reduce_sum %attention_1$grad$19 axes [3] keep_dims true phase backward : (tensor<2x4x6x6xf32>) -> tensor<2x4x6x1xf32>
    %attention_1$grad$21 = nn.sub %attention_1$grad$18, %attention_1$grad$20 phase backward : (tensor<2x4x6x6xf32>, tensor<2x4x6x1xf32>) -> tensor<2x4x6x6xf32>
    %attention_1$grad$22 = nn.mul %attention_1$grad$17, %attention_1$grad$21 phase backward : (tensor<2x4x6x6xf32>, tensor<2x4x6x6xf32>) -> tensor<2x4x6x6xf32>
    %attention_1$grad$23 = nn.reduce_sum %attention_1$grad$22 axes [0] phase backward pending [4:1] : (tensor<2x4x6x6xf32>) -> tensor<4x6x6xf32>
    %attention_1$grad$24 = nn.reshape %attention_1$grad$23 phase backward pending [4:1] : (tensor<4x6x6xf32>) -> tensor<1x4x6x6xf32>
    %attention_0$grad$0 = nn.attention_gradient %transpose_3$grad, %transpose_0, %transpose_1, %transpose_2 of query scale 0.5 causal true phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>) -> tensor<2x4x6x4xf32>
    %attention_0$grad$1 = nn.attention_gradient %transpose_3$grad, %transpose_0, %transpose_1, %transpose_2 of key scale 0.5 causal true phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>) -> tensor<2x4x6x4xf32>
    %attention_0$grad$2 = nn.attention_gradient %transpose_3$grad, %transpose_0, %transpose_1, %transpose_2 of value scale 0.5 causal true phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>) -> tensor<2x4x6x4xf32>
    %transpose_0$grad.sum1 = nn.add %attention_1$grad$0, %attention_0$grad$0 phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>) -> tensor<2x4x6x4xf32>
    %transpose_1$grad.sum1 = nn.add %attention_1$grad$1, %attention_0$grad$1 phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>) -> tensor<2x4x6x4xf32>
    %transpose_2$grad.sum1 = nn.add %attention_1$grad$2, %attention_0$grad$2 phase backward : (tensor<2x4x6x4xf32>, tensor<2x4x6x4xf32>) -> tensor<2x4x6x4xf32>
    %transpose_2$grad = nn.transpose %transpose_2$grad.sum1 perm [0, 2, 1, 3] phase backward : (tensor<2x4x6x4xf32>) -> tensor<2x6x4x4xf32>
    %reshape_2$grad = nn.reshape %transpose_2$grad phase backward : (tensor<2x6x4x4xf32>) -> tensor<2x6x16xf32>
    %value.add$grad = nn.reduce_sum %reshape_2$grad axes [0, 1] phase backward pending [4:1] : (tensor<2x6x16xf32>) -> tensor<16xf32>
    %value.matmul$grad$0 = nn.dot %reshape_2$grad, %value.weight contract [[2, 0]] phase backward : (tensor<2x6x16xf32>, tensor<16x16xf32>) -> tensor<2x6x16xf32>
    %value.matmul$grad$1 = nn.dot %reshape_2$grad, %norm.add contract [[0, 0], [1, 1]] phase backward pending [4:1] : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<16x16xf32>
    %transpose_1$grad = nn.transpose %transpose_1$grad.sum1 perm [0, 2, 1, 3] phase backward : (tensor<2x4x6x4xf32>) -> tensor<2x6x4x4xf32>
    %reshape_1$grad = nn.reshape %transpose_1$grad phase backward : (tensor<2x6x4x4xf32>) -> tensor<2x6x16xf32>
    %key.add$grad = nn.reduce_sum %reshape_1$grad axes [0, 1] phase backward pending [4:1] : (tensor<2x6x16xf32>) -> tensor<16xf32>
    %key.matmul$grad$0 = nn.dot %reshape_1$grad, %key.weight contract [[2, 0]] phase backward : (tensor<2x6x16xf32>, tensor<16x16xf32>) -> tensor<2x6x16xf32>
    %key.matmul$grad$1 = nn.dot %reshape_1$grad, %norm.add contract [[0, 0], [1, 1]] phase backward pending [4:1] : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<16x16xf32>
    %norm.add$grad.sum1 = nn.add %value.matmul$grad$0, %key.matmul$grad$0 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %transpose_0$grad = nn.transpose %transpose_0$grad.sum1 perm [0, 2, 1, 3] phase backward : (tensor<2x4x6x4xf32>) -> tensor<2x6x4x4xf32>
    %reshape_0$grad = nn.reshape %transpose_0$grad phase backward : (tensor<2x6x4x4xf32>) -> tensor<2x6x16xf32>
    %query.add$grad = nn.reduce_sum %reshape_0$grad axes [0, 1] phase backward pending [4:1] : (tensor<2x6x16xf32>) -> tensor<16xf32>
    %query.matmul$grad$0 = nn.dot %reshape_0$grad, %query.weight contract [[2, 0]] phase backward : (tensor<2x6x16xf32>, tensor<16x16xf32>) -> tensor<2x6x16xf32>
    %query.matmul$grad$1 = nn.dot %reshape_0$grad, %norm.add contract [[0, 0], [1, 1]] phase backward pending [4:1] : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<16x16xf32>
    %norm.add$grad.sum2 = nn.add %norm.add$grad.sum1, %query.matmul$grad$0 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %norm.add$grad = nn.reduce_sum %norm.add$grad.sum2 axes [0, 1] phase backward pending [4:1] : (tensor<2x6x16xf32>) -> tensor<16xf32>
    %norm.mul$grad$0 = nn.mul %norm.add$grad.sum2, %norm.gamma phase backward : (tensor<2x6x16xf32>, tensor<16xf32>) -> tensor<2x6x16xf32>
    %norm.mul$grad$1 = nn.mul %norm.add$grad.sum2, %norm.layer_norm$10 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %norm.mul$grad$2 = nn.reduce_sum %norm.mul$grad$1 axes [0, 1] phase backward pending [4:1] : (tensor<2x6x16xf32>) -> tensor<16xf32>
    %norm.layer_norm$10$grad$0 = nn.mul %norm.mul$grad$0, %norm.layer_norm$9 phase backward : (tensor<2x6x16xf32>, tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$10$grad$1 = nn.mul %norm.mul$grad$0, %norm.layer_norm$3 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$10$grad$2 = nn.reduce_sum %norm.layer_norm$10$grad$1 axes [2] phase backward : (tensor<2x6x16xf32>) -> tensor<2x6xf32>
    %norm.layer_norm$10$grad$3 = nn.reshape %norm.layer_norm$10$grad$2 phase backward : (tensor<2x6xf32>) -> tensor<2x6x1xf32>
    %norm.layer_norm$9$grad$0 = nn.div %norm.layer_norm$9, %norm.layer_norm$8 phase backward : (tensor<2x6x1xf32>, tensor<2x6x1xf32>) -> tensor<2x6x1xf32>
    %norm.layer_norm$9$grad$2 = nn.mul %norm.layer_norm$9$grad$0, %29 phase backward : (tensor<2x6x1xf32>, tensor<f32>) -> tensor<2x6x1xf32>
    %norm.layer_norm$9$grad$3 = nn.mul %norm.layer_norm$10$grad$3, %norm.layer_norm$9$grad$2 phase backward : (tensor<2x6x1xf32>, tensor<2x6x1xf32>) -> tensor<2x6x1xf32>
    %norm.layer_norm$6$grad = nn.div %norm.layer_norm$9$grad$3, %0 phase backward : (tensor<2x6x1xf32>, tensor<f32>) -> tensor<2x6x1xf32>
    %norm.layer_norm$5$grad = nn.broadcast %norm.layer_norm$6$grad dims [0, 1, 2] phase backward : (tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$4$grad$0 = nn.mul %norm.layer_norm$5$grad, %norm.layer_norm$3 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$4$grad$1 = nn.mul %norm.layer_norm$5$grad, %norm.layer_norm$3 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$3$grad.sum1 = nn.add %norm.layer_norm$10$grad$0, %norm.layer_norm$4$grad$0 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$3$grad.sum2 = nn.add %norm.layer_norm$3$grad.sum1, %norm.layer_norm$4$grad$1 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$3$grad$0 = nn.neg %norm.layer_norm$3$grad.sum2 phase backward : (tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$3$grad$1 = nn.reduce_sum %norm.layer_norm$3$grad$0 axes [2] phase backward : (tensor<2x6x16xf32>) -> tensor<2x6xf32>
    %norm.layer_norm$3$grad$2 = nn.reshape %norm.layer_norm$3$grad$1 phase backward : (tensor<2x6xf32>) -> tensor<2x6x1xf32>
    %tokens_1$grad.sum1 = nn.add %add_5$grad.sum3, %norm.layer_norm$3$grad.sum2 phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %norm.layer_norm$2$grad = nn.div %norm.layer_norm$3$grad$2, %0 phase backward : (tensor<2x6x1xf32>, tensor<f32>) -> tensor<2x6x1xf32>
    %norm.layer_norm$0$grad = nn.broadcast %norm.layer_norm$2$grad dims [0, 1, 2] phase backward : (tensor<2x6x1xf32>) -> tensor<2x6x16xf32>
    %tokens_1$grad.sum2 = nn.add %tokens_1$grad.sum1, %norm.layer_norm$0$grad phase backward : (tensor<2x6x16xf32>, tensor<2x6x16xf32>) -> tensor<2x6x16xf32>
    %tokens_1$grad = nn.scatter %tokens_1$grad.sum2, %tokens dims [0] phase backward pending [4:1] : (tensor<2x6x16xf32>, tensor<2x6xi32>) -> tensor<12x16xf32>
    %31 = nn.reshape %head.matmul$grad$1 phase backward : (tensor<12x16xf32>) -> tensor<192xf32>
    %32 = nn.reshape %down.matmul$grad$1 phase backward : (tensor<16x32xf32>) -> tensor<512xf32>
    %33 = nn.reshape %up.matmul$grad$1 phase backward : (tensor<32x16xf32>) -> tensor<512xf32>
    %34 = nn.reshape %attention_1$grad$24 phase backward : (tensor<1x4x6x6xf32>) -> tensor<144xf32>
    %35 = nn.reshape %value.matmul$grad$1 phase backward : (tensor<16x16xf32>) -> tensor<256xf32>
    %36 = nn.reshape %key.matmul$grad$1 phase backward : (tensor<16x16xf32>) -> tensor<256xf32>
    %37 = nn.reshape %query.matmul$grad$1 phase backward : (tensor<16x16xf32>) -> tensor<256xf32>
    %38 = nn.reshape %tokens_1$grad phase backward : (tensor<12x16xf32>) -> tensor<192xf32>
    %39 = nn.concat %head.add$grad, %31, %down.add$grad, %32, %up.add$grad, %33, %34, %value.add$grad, %35, %key.add$grad, %36, %query.add$grad, %37, %norm.add$grad, %norm.mul$grad$2, %38 dim 0 phase backward : (tensor<12xf32>, tensor<192xf32>, tensor<16xf32>, tensor<512xf32>, tensor<32xf32>, tensor<512xf32>, tensor<144xf32>, tensor<16xf32>, tensor<256xf32>, tensor<16xf32>, tensor<256xf32>, tensor<16xf32>, tensor<256xf32>, tensor<16xf32>, tensor<16xf32>, tensor<192xf32>) -> tensor<2460xf32>
    %40 = dist.all_reduce %39 over [4:1] phase backward reason "16 gradients, up to tokens_1$grad to tokens.weight$update$1" : (tensor<2460xf32>) -> tensor<2460xf32>
    %41 = nn.slice %40 start [0] stop [12] phase backward : (tensor<2460xf32>) -> tensor<12xf32>
    %42 = nn.slice %40 start [12] stop [204] phase backward : (tensor<2460xf32>) -> tensor<192xf32>
    %43 = nn.reshape %42 phase backward : (tensor<192xf32>) -> tensor<12x16xf32>
    %44 = nn.slice %40 start [204] stop [220] phase backward : (tensor<2460xf32>) -> tensor<16xf32>
    %45 = nn.slice %40 start [220] stop [732] phase backward : (tensor<2460xf32>) -> tensor<512xf32>
    %46 = nn.reshape %45 phase backward : (tensor<512xf32>) -> tensor<16x32xf32>
    %47 = nn.slice %40 start [732] stop [764] phase backward : (tensor<2460xf32>) -> tensor<32xf32>
    %48 = nn.slice %40 start [764] stop [1276] phase backward : (tensor<2460xf32>) -> tensor<512xf32>
    %49 = nn.reshape %48 phase backward : (tensor<512xf32>) -> tensor<32x16xf32>
    %50 = nn.slice %40 start [1276] stop [1420] phase backward : (tensor<2460xf32>) -> tensor<144xf32>
    %51 = nn.reshape %50 phase backward : (tensor<144xf32>) -> tensor<1x4x6x6xf32>
    %52 = nn.slice %40 start [1420] stop [1436] phase backward : (tensor<2460xf32>) -> tensor<16xf32>
    %53 = nn.slice %40 start [1436] stop [1692] phase backward : (tensor<2460xf32>) -> tensor<256xf32>
    %54 = nn.reshape %53 phase backward : (tensor<256xf32>) -> tensor<16x16xf32>
    %55 = nn.slice %40 start [1692] stop [1708] phase backward : (tensor<2460xf32>) -> tensor<16xf32>
    %56 = nn.slice %40 start [1708] stop [1964] phase backward : (tensor<2460xf32>) -> tensor<256xf32>
    %57 = nn.reshape %56 phase backward : (tensor<256xf32>) -> tensor<16x16xf32>
    %58 = nn.slice %40 start [1964] stop [1980] phase backward : (tensor<2460xf32>) -> tensor<16xf32>
    %59 = nn.slice %40 start [1980] stop [2236] phase backward : (tensor<2460xf32>) -> tensor<256xf32>
    %60 = nn.reshape %59 phase backward : (tensor<256xf32>) -> tensor<16x16xf32>
    %61 = nn.slice %40 start [2236] stop [2252] phase backward : (tensor<2460xf32>) -> tensor<16xf32>
    %62 = nn.slice %40 start [2252] stop [2268] phase backward : (tensor<2460xf32>) -> tensor<16xf32>
    %63 = nn.slice %40 start [2268] stop [2460] phase backward : (tensor<2460xf32>) -> tensor<192xf32>
    %64 = nn.reshape %63 phase backward : (tensor<192xf32>) -> tensor<12x16xf32>
    %65 = nn.constant value 0.01 : () -> tensor<f32>
    %tokens.weight$update$1 = nn.mul %64, %65 phase update : (tensor<12x16xf32>, tensor<f32>) -> tensor<12x16xf32>
    %tokens.weight$update$2 = nn.sub %tokens.weight, %tokens.weight$update$1 phase update : (tensor<12x16xf32>, tensor<12x16xf32>) -> tensor<12x16xf32>
    %norm.gamma$update$1 = nn.mul %62, %65 phase update : (tensor<16xf32>, tensor<f32>) -> tensor<16xf32>
    %norm.gamma$update$2 = nn.sub %norm.gamma, %norm.gamma$update$1 phase update : (tensor<16xf32>, tensor<16xf32>) -> tensor<16xf32>
    %norm.beta$update$1 = nn.mul %61, %65 phase update : (tensor<16xf32>, tensor<f32>) -> tensor<16xf32>
    %norm.beta$update$2 = nn.sub %norm.beta, %norm.beta$update$1 phase update : (tensor<16xf32>, tensor<16xf32>) -> tensor<16xf32>
    %query.weight$update$1 = nn.mul %60, %65 phase update : (tensor<16x16xf32>, tensor<f32>) -> tensor<16x16xf32>
    %query.weight$update$2 = nn.sub %query.weight, %query.weight$update$1 phase update : (tensor<16x16xf32>, tensor<16x16xf32>) -> tensor<16x16xf32>
    %query.bias$update$1 = nn.mul %58, %65 phase update : (tensor<16xf32>, tensor<f32>) -> tensor<16xf32>
    %query.bias$update$2 = nn.sub %query.bias, %query.bias$update$1 phase update : (tensor<16xf32>, tensor<16xf32>) -> tensor<16xf32>
    %key.weight$update$1 = nn.mul %57, %65 phase update : (tensor<16x16xf32>, tensor<f32>) -> tensor<16x16xf32>
    %key.weight$update$2 = nn.sub %key.weight, %key.weight$update$1 phase update : (tensor<16x16xf32>, tensor<16x16xf32>) -> tensor<16x16xf32>
    %key.bias$update$1 = nn.mul %55, %65 phase update : (tensor<16xf32>, tensor<f32>) -> tensor<16xf32>
    %key.bias$update$2 = nn.sub %key.bias, %key.bias$update$1 phase update : (tensor<16xf32>, tensor<16xf32>) -> tensor<16xf32>
    %value.weight$update$1 = nn.mul %54, %65 phase update : (tensor<16x16xf32>, tensor<f32>) -> tensor<16x16xf32>
    %value.weight$update$2 = nn.sub %value.weight, %value.weight$update$1 phase update : (tensor<16x16xf32>, tensor<16x16xf32>) -> tensor<16x16xf32>
    %value.bias$update$1 = nn.mul %52, %65 phase update : (tensor<16xf32>, tensor<f32>) -> tensor<16xf32>
    %value.bias$update$2 = nn.sub %value.bias, %value.bias$update$1 phase update : (tensor<16xf32>, tensor<16xf32>) -> tensor<16xf32>
    %bias$update$1 = nn.mul %51, %65 phase update : (tensor<1x4x6x6xf32>, tensor<f32>) -> tensor<1x4x6x6xf32>
    %bias$update$2 = nn.sub %bias, %bias$update$1 phase update : (tensor<1x4x6x6xf32>, tensor<1x4x6x6xf32>) -> tensor<1x4x6x6xf32>
    %up.weight$update$1 = nn.mul %49, %65 phase update : (tensor<32x16xf32>, tensor<f32>) -> tensor<32x16xf32>
    %up.weight$update$2 = nn.sub %up.weight, %up.weight$update$1 phase update : (tensor<32x16xf32>, tensor<32x16xf32>) -> tensor<32x16xf32>
    %up.bias$update$1 = nn.mul %47, %65 phase update : (tensor<32xf32>, tensor<f32>) -> tensor<32xf32>
    %up.bias$update$2 = nn.sub %up.bias, %up.bias$update$1 phase update : (tensor<32xf32>, tensor<32xf32>) -> tensor<32xf32>
    %down.weight$update$1 = nn.mul %46, %65 phase update : (tensor<16x32xf32>, tensor<f32>) -> tensor<16x32xf32>
    %down.weight$update$2 = nn.sub %down.weight, %down.weight$update$1 phase update : (tensor<16x32xf32>, tensor<16x32xf32>) -> tensor<16x32xf32>
    %down.bias$update$1 = nn.mul %44, %65 phase update : (tensor<16xf32>, tensor<f32>) -> tensor<16xf32>
    %down.bias$update$2 = nn.sub %down.bias, %down.bias$update$1 phase update : (tensor<16xf32>, tensor<16xf32>) -> tensor<16xf32>
    %head.weight$update$1 = nn.mul %43, %65 phase update : (tensor<12x16xf32>, tensor<f32>) -> tensor<12x16xf32>
    %head.weight$update$2 = nn.sub %head.weight, %head.weight$update$1 phase update : (tensor<12x16xf32>, tensor<12x16xf32>) -> tensor<12x16xf32>
    %head.bias$update$1 = nn.mul %41, %65 phase update : (tensor<12xf32>, tensor<f32>) -> tensor<12xf32>
    %head.bias$update$2 = nn.sub %head.bias, %head.bias$update$1 phase update : (tensor<12xf32>, tensor<12xf32>) -> tensor<12xf32>
    func.return %reduce_mean_0$2, %drop$74, %tokens.weight$update$2, %norm.gamma$update$2, %norm.beta$update$2, %query.weight$update$2, %query.bias$update$2, %key.weight$update$2, %key.bias$update$2, %value.weight$update$2, %value.bias$update$2, %bias$update$2, %up.weight$update$2, %up.bias$update$2, %down.weight$update$2, %down.bias$update$2, %head.weight$update$2, %head.bias$update$2 : tensor<f32>, tensor<i32>, tensor<12x16xf32>, tensor<16xf32>, tensor<16xf32>, tensor<16x16xf32>, tensor<16xf32>, tensor<16x16xf32>, tensor<16xf32>, tensor<16x16xf32>, tensor<16xf32>, tensor<1x4x6x6xf32>, tensor<32x16xf32>, tensor<32xf32>, tensor<16x32xf32>, tensor<16xf32>, tensor<12x16xf32>, tensor<12xf32>
  }
}
