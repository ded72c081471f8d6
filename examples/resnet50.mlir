// Written by examples/resnet50.py --batch 256 --image 224 --classes 65536
builtin.module attributes {parcomp.version = 1, parcomp.options = {beta = #nn.literal<400.0>, elementwise_follow = true}} {
  func.func @main(
      %x: tensor<256x3x224x224xf32> {nn.role = "batch"},
      %label: tensor<256xi32> {nn.role = "batch"},
      %conv1.weight: tensor<64x3x7x7xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %bn1.gamma: tensor<64xf32> {nn.role = "parameter", nn.init = "ones"},
      %bn1.beta: tensor<64xf32> {nn.role = "parameter", nn.init = "zeros"},
      %bn1.moving_mean: tensor<64xf32> {nn.role = "buffer", nn.init = "zeros"},
      %bn1.moving_variance: tensor<64xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer1.0.conv1.weight: tensor<64x64x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer1.0.bn1.gamma: tensor<64xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer1.0.bn1.beta: tensor<64xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer1.0.bn1.moving_mean: tensor<64xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer1.0.bn1.moving_variance: tensor<64xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer1.0.conv2.weight: tensor<64x64x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer1.0.bn2.gamma: tensor<64xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer1.0.bn2.beta: tensor<64xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer1.0.bn2.moving_mean: tensor<64xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer1.0.bn2.moving_variance: tensor<64xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer1.0.conv3.weight: tensor<256x64x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer1.0.bn3.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer1.0.bn3.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer1.0.bn3.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer1.0.bn3.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer1.0.conv_down_sample.weight: tensor<256x64x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer1.0.bn_down_sample.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer1.0.bn_down_sample.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer1.0.bn_down_sample.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer1.0.bn_down_sample.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer1.1.conv1.weight: tensor<64x256x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer1.1.bn1.gamma: tensor<64xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer1.1.bn1.beta: tensor<64xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer1.1.bn1.moving_mean: tensor<64xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer1.1.bn1.moving_variance: tensor<64xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer1.1.conv2.weight: tensor<64x64x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer1.1.bn2.gamma: tensor<64xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer1.1.bn2.beta: tensor<64xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer1.1.bn2.moving_mean: tensor<64xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer1.1.bn2.moving_variance: tensor<64xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer1.1.conv3.weight: tensor<256x64x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer1.1.bn3.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer1.1.bn3.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer1.1.bn3.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer1.1.bn3.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer1.2.conv1.weight: tensor<64x256x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer1.2.bn1.gamma: tensor<64xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer1.2.bn1.beta: tensor<64xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer1.2.bn1.moving_mean: tensor<64xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer1.2.bn1.moving_variance: tensor<64xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer1.2.conv2.weight: tensor<64x64x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer1.2.bn2.gamma: tensor<64xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer1.2.bn2.beta: tensor<64xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer1.2.bn2.moving_mean: tensor<64xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer1.2.bn2.moving_variance: tensor<64xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer1.2.conv3.weight: tensor<256x64x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer1.2.bn3.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer1.2.bn3.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer1.2.bn3.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer1.2.bn3.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.0.conv1.weight: tensor<128x256x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.0.bn1.gamma: tensor<128xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.0.bn1.beta: tensor<128xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.0.bn1.moving_mean: tensor<128xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.0.bn1.moving_variance: tensor<128xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.0.conv2.weight: tensor<128x128x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.0.bn2.gamma: tensor<128xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.0.bn2.beta: tensor<128xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.0.bn2.moving_mean: tensor<128xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.0.bn2.moving_variance: tensor<128xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.0.conv3.weight: tensor<512x128x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.0.bn3.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.0.bn3.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.0.bn3.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.0.bn3.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.0.conv_down_sample.weight: tensor<512x256x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.0.bn_down_sample.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.0.bn_down_sample.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.0.bn_down_sample.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.0.bn_down_sample.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.1.conv1.weight: tensor<128x512x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.1.bn1.gamma: tensor<128xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.1.bn1.beta: tensor<128xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.1.bn1.moving_mean: tensor<128xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.1.bn1.moving_variance: tensor<128xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.1.conv2.weight: tensor<128x128x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.1.bn2.gamma: tensor<128xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.1.bn2.beta: tensor<128xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.1.bn2.moving_mean: tensor<128xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.1.bn2.moving_variance: tensor<128xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.1.conv3.weight: tensor<512x128x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.1.bn3.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.1.bn3.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.1.bn3.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.1.bn3.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.2.conv1.weight: tensor<128x512x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.2.bn1.gamma: tensor<128xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.2.bn1.beta: tensor<128xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.2.bn1.moving_mean: tensor<128xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.2.bn1.moving_variance: tensor<128xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.2.conv2.weight: tensor<128x128x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.2.bn2.gamma: tensor<128xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.2.bn2.beta: tensor<128xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.2.bn2.moving_mean: tensor<128xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.2.bn2.moving_variance: tensor<128xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.2.conv3.weight: tensor<512x128x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.2.bn3.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.2.bn3.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.2.bn3.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.2.bn3.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.3.conv1.weight: tensor<128x512x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.3.bn1.gamma: tensor<128xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.3.bn1.beta: tensor<128xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.3.bn1.moving_mean: tensor<128xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.3.bn1.moving_variance: tensor<128xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.3.conv2.weight: tensor<128x128x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.3.bn2.gamma: tensor<128xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.3.bn2.beta: tensor<128xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.3.bn2.moving_mean: tensor<128xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.3.bn2.moving_variance: tensor<128xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer2.3.conv3.weight: tensor<512x128x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer2.3.bn3.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer2.3.bn3.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer2.3.bn3.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer2.3.bn3.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.0.conv1.weight: tensor<256x512x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.0.bn1.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.0.bn1.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.0.bn1.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.0.bn1.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.0.conv2.weight: tensor<256x256x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.0.bn2.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.0.bn2.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.0.bn2.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.0.bn2.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.0.conv3.weight: tensor<1024x256x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.0.bn3.gamma: tensor<1024xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.0.bn3.beta: tensor<1024xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.0.bn3.moving_mean: tensor<1024xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.0.bn3.moving_variance: tensor<1024xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.0.conv_down_sample.weight: tensor<1024x512x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.0.bn_down_sample.gamma: tensor<1024xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.0.bn_down_sample.beta: tensor<1024xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.0.bn_down_sample.moving_mean: tensor<1024xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.0.bn_down_sample.moving_variance: tensor<1024xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.1.conv1.weight: tensor<256x1024x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.1.bn1.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.1.bn1.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.1.bn1.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.1.bn1.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.1.conv2.weight: tensor<256x256x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.1.bn2.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.1.bn2.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.1.bn2.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.1.bn2.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.1.conv3.weight: tensor<1024x256x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.1.bn3.gamma: tensor<1024xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.1.bn3.beta: tensor<1024xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.1.bn3.moving_mean: tensor<1024xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.1.bn3.moving_variance: tensor<1024xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.2.conv1.weight: tensor<256x1024x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.2.bn1.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.2.bn1.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.2.bn1.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.2.bn1.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.2.conv2.weight: tensor<256x256x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.2.bn2.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.2.bn2.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.2.bn2.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.2.bn2.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.2.conv3.weight: tensor<1024x256x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.2.bn3.gamma: tensor<1024xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.2.bn3.beta: tensor<1024xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.2.bn3.moving_mean: tensor<1024xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.2.bn3.moving_variance: tensor<1024xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.3.conv1.weight: tensor<256x1024x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.3.bn1.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.3.bn1.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.3.bn1.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.3.bn1.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.3.conv2.weight: tensor<256x256x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.3.bn2.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.3.bn2.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.3.bn2.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.3.bn2.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.3.conv3.weight: tensor<1024x256x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.3.bn3.gamma: tensor<1024xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.3.bn3.beta: tensor<1024xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.3.bn3.moving_mean: tensor<1024xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.3.bn3.moving_variance: tensor<1024xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.4.conv1.weight: tensor<256x1024x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.4.bn1.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.4.bn1.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.4.bn1.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.4.bn1.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.4.conv2.weight: tensor<256x256x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.4.bn2.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.4.bn2.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.4.bn2.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.4.bn2.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.4.conv3.weight: tensor<1024x256x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.4.bn3.gamma: tensor<1024xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.4.bn3.beta: tensor<1024xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.4.bn3.moving_mean: tensor<1024xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.4.bn3.moving_variance: tensor<1024xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.5.conv1.weight: tensor<256x1024x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.5.bn1.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.5.bn1.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.5.bn1.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.5.bn1.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.5.conv2.weight: tensor<256x256x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.5.bn2.gamma: tensor<256xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.5.bn2.beta: tensor<256xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.5.bn2.moving_mean: tensor<256xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.5.bn2.moving_variance: tensor<256xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer3.5.conv3.weight: tensor<1024x256x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer3.5.bn3.gamma: tensor<1024xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer3.5.bn3.beta: tensor<1024xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer3.5.bn3.moving_mean: tensor<1024xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer3.5.bn3.moving_variance: tensor<1024xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer4.0.conv1.weight: tensor<512x1024x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer4.0.bn1.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer4.0.bn1.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer4.0.bn1.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer4.0.bn1.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer4.0.conv2.weight: tensor<512x512x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer4.0.bn2.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer4.0.bn2.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer4.0.bn2.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer4.0.bn2.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer4.0.conv3.weight: tensor<2048x512x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer4.0.bn3.gamma: tensor<2048xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer4.0.bn3.beta: tensor<2048xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer4.0.bn3.moving_mean: tensor<2048xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer4.0.bn3.moving_variance: tensor<2048xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer4.0.conv_down_sample.weight: tensor<2048x1024x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer4.0.bn_down_sample.gamma: tensor<2048xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer4.0.bn_down_sample.beta: tensor<2048xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer4.0.bn_down_sample.moving_mean: tensor<2048xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer4.0.bn_down_sample.moving_variance: tensor<2048xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer4.1.conv1.weight: tensor<512x2048x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer4.1.bn1.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer4.1.bn1.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer4.1.bn1.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer4.1.bn1.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer4.1.conv2.weight: tensor<512x512x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer4.1.bn2.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer4.1.bn2.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer4.1.bn2.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer4.1.bn2.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer4.1.conv3.weight: tensor<2048x512x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer4.1.bn3.gamma: tensor<2048xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer4.1.bn3.beta: tensor<2048xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer4.1.bn3.moving_mean: tensor<2048xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer4.1.bn3.moving_variance: tensor<2048xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer4.2.conv1.weight: tensor<512x2048x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer4.2.bn1.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer4.2.bn1.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer4.2.bn1.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer4.2.bn1.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer4.2.conv2.weight: tensor<512x512x3x3xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer4.2.bn2.gamma: tensor<512xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer4.2.bn2.beta: tensor<512xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer4.2.bn2.moving_mean: tensor<512xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer4.2.bn2.moving_variance: tensor<512xf32> {nn.role = "buffer", nn.init = "ones"},
      %layer4.2.conv3.weight: tensor<2048x512x1x1xf32> {nn.role = "parameter", nn.init = "he(0.0, 0)"},
      %layer4.2.bn3.gamma: tensor<2048xf32> {nn.role = "parameter", nn.init = "ones"},
      %layer4.2.bn3.beta: tensor<2048xf32> {nn.role = "parameter", nn.init = "zeros"},
      %layer4.2.bn3.moving_mean: tensor<2048xf32> {nn.role = "buffer", nn.init = "zeros"},
      %layer4.2.bn3.moving_variance: tensor<2048xf32> {nn.role = "buffer", nn.init = "ones"},
      %end_point.weight: tensor<65536x2048xf32> {nn.role = "parameter", nn.init = "xavier(1.0)"},
      %end_point.bias: tensor<65536xf32> {nn.role = "parameter", nn.init = "zeros"}
  ) -> (tensor<f32>) {
    %conv1 = nn.conv2d %x, %conv1.weight stride 2 padding same : (tensor<256x3x224x224xf32>, tensor<64x3x7x7xf32>) -> tensor<256x64x112x112xf32>
    %bn1 = nn.batch_norm %conv1, %bn1.gamma, %bn1.beta, %bn1.moving_mean, %bn1.moving_variance training true : (tensor<256x64x112x112xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>) -> tensor<256x64x112x112xf32>
    %relu = nn.relu %bn1 : (tensor<256x64x112x112xf32>) -> tensor<256x64x112x112xf32>
    %max_pool = nn.max_pool %relu window 3 stride 2 padding same : (tensor<256x64x112x112xf32>) -> tensor<256x64x56x56xf32>
    %layer1.0.conv1 = nn.conv2d %max_pool, %layer1.0.conv1.weight stride 1 padding same : (tensor<256x64x56x56xf32>, tensor<64x64x1x1xf32>) -> tensor<256x64x56x56xf32>
    %layer1.0.bn1 = nn.batch_norm %layer1.0.conv1, %layer1.0.bn1.gamma, %layer1.0.bn1.beta, %layer1.0.bn1.moving_mean, %layer1.0.bn1.moving_variance training true : (tensor<256x64x56x56xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>) -> tensor<256x64x56x56xf32>
    %layer1.0.relu1 = nn.relu %layer1.0.bn1 : (tensor<256x64x56x56xf32>) -> tensor<256x64x56x56xf32>
    %layer1.0.conv2 = nn.conv2d %layer1.0.relu1, %layer1.0.conv2.weight stride 1 padding same : (tensor<256x64x56x56xf32>, tensor<64x64x3x3xf32>) -> tensor<256x64x56x56xf32>
    %layer1.0.bn2 = nn.batch_norm %layer1.0.conv2, %layer1.0.bn2.gamma, %layer1.0.bn2.beta, %layer1.0.bn2.moving_mean, %layer1.0.bn2.moving_variance training true : (tensor<256x64x56x56xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>) -> tensor<256x64x56x56xf32>
    %layer1.0.relu2 = nn.relu %layer1.0.bn2 : (tensor<256x64x56x56xf32>) -> tensor<256x64x56x56xf32>
    %layer1.0.conv3 = nn.conv2d %layer1.0.relu2, %layer1.0.conv3.weight stride 1 padding same : (tensor<256x64x56x56xf32>, tensor<256x64x1x1xf32>) -> tensor<256x256x56x56xf32>
    %layer1.0.bn3 = nn.batch_norm %layer1.0.conv3, %layer1.0.bn3.gamma, %layer1.0.bn3.beta, %layer1.0.bn3.moving_mean, %layer1.0.bn3.moving_variance training true : (tensor<256x256x56x56xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x56x56xf32>
    %layer1.0.conv_down_sample = nn.conv2d %max_pool, %layer1.0.conv_down_sample.weight stride 1 padding same : (tensor<256x64x56x56xf32>, tensor<256x64x1x1xf32>) -> tensor<256x256x56x56xf32>
    %layer1.0.bn_down_sample = nn.batch_norm %layer1.0.conv_down_sample, %layer1.0.bn_down_sample.gamma, %layer1.0.bn_down_sample.beta, %layer1.0.bn_down_sample.moving_mean, %layer1.0.bn_down_sample.moving_variance training true : (tensor<256x256x56x56xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x56x56xf32>
    %layer1.0.add = nn.add %layer1.0.bn3, %layer1.0.bn_down_sample : (tensor<256x256x56x56xf32>, tensor<256x256x56x56xf32>) -> tensor<256x256x56x56xf32>
    %layer1.0.relu3 = nn.relu %layer1.0.add : (tensor<256x256x56x56xf32>) -> tensor<256x256x56x56xf32>
    %layer1.1.conv1 = nn.conv2d %layer1.0.relu3, %layer1.1.conv1.weight stride 1 padding same : (tensor<256x256x56x56xf32>, tensor<64x256x1x1xf32>) -> tensor<256x64x56x56xf32>
    %layer1.1.bn1 = nn.batch_norm %layer1.1.conv1, %layer1.1.bn1.gamma, %layer1.1.bn1.beta, %layer1.1.bn1.moving_mean, %layer1.1.bn1.moving_variance training true : (tensor<256x64x56x56xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>) -> tensor<256x64x56x56xf32>
    %layer1.1.relu1 = nn.relu %layer1.1.bn1 : (tensor<256x64x56x56xf32>) -> tensor<256x64x56x56xf32>
    %layer1.1.conv2 = nn.conv2d %layer1.1.relu1, %layer1.1.conv2.weight stride 1 padding same : (tensor<256x64x56x56xf32>, tensor<64x64x3x3xf32>) -> tensor<256x64x56x56xf32>
    %layer1.1.bn2 = nn.batch_norm %layer1.1.conv2, %layer1.1.bn2.gamma, %layer1.1.bn2.beta, %layer1.1.bn2.moving_mean, %layer1.1.bn2.moving_variance training true : (tensor<256x64x56x56xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>) -> tensor<256x64x56x56xf32>
    %layer1.1.relu2 = nn.relu %layer1.1.bn2 : (tensor<256x64x56x56xf32>) -> tensor<256x64x56x56xf32>
    %layer1.1.conv3 = nn.conv2d %layer1.1.relu2, %layer1.1.conv3.weight stride 1 padding same : (tensor<256x64x56x56xf32>, tensor<256x64x1x1xf32>) -> tensor<256x256x56x56xf32>
    %layer1.1.bn3 = nn.batch_norm %layer1.1.conv3, %layer1.1.bn3.gamma, %layer1.1.bn3.beta, %layer1.1.bn3.moving_mean, %layer1.1.bn3.moving_variance training true : (tensor<256x256x56x56xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x56x56xf32>
    %layer1.1.add = nn.add %layer1.1.bn3, %layer1.0.relu3 : (tensor<256x256x56x56xf32>, tensor<256x256x56x56xf32>) -> tensor<256x256x56x56xf32>
    %layer1.1.relu3 = nn.relu %layer1.1.add : (tensor<256x256x56x56xf32>) -> tensor<256x256x56x56xf32>
    %layer1.2.conv1 = nn.conv2d %layer1.1.relu3, %layer1.2.conv1.weight stride 1 padding same : (tensor<256x256x56x56xf32>, tensor<64x256x1x1xf32>) -> tensor<256x64x56x56xf32>
    %layer1.2.bn1 = nn.batch_norm %layer1.2.conv1, %layer1.2.bn1.gamma, %layer1.2.bn1.beta, %layer1.2.bn1.moving_mean, %layer1.2.bn1.moving_variance training true : (tensor<256x64x56x56xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>) -> tensor<256x64x56x56xf32>
    %layer1.2.relu1 = nn.relu %layer1.2.bn1 : (tensor<256x64x56x56xf32>) -> tensor<256x64x56x56xf32>
    %layer1.2.conv2 = nn.conv2d %layer1.2.relu1, %layer1.2.conv2.weight stride 2 padding same : (tensor<256x64x56x56xf32>, tensor<64x64x3x3xf32>) -> tensor<256x64x28x28xf32>
    %layer1.2.bn2 = nn.batch_norm %layer1.2.conv2, %layer1.2.bn2.gamma, %layer1.2.bn2.beta, %layer1.2.bn2.moving_mean, %layer1.2.bn2.moving_variance training true : (tensor<256x64x28x28xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>, tensor<64xf32>) -> tensor<256x64x28x28xf32>
    %layer1.2.relu2 = nn.relu %layer1.2.bn2 : (tensor<256x64x28x28xf32>) -> tensor<256x64x28x28xf32>
    %layer1.2.conv3 = nn.conv2d %layer1.2.relu2, %layer1.2.conv3.weight stride 1 padding same : (tensor<256x64x28x28xf32>, tensor<256x64x1x1xf32>) -> tensor<256x256x28x28xf32>
    %layer1.2.bn3 = nn.batch_norm %layer1.2.conv3, %layer1.2.bn3.gamma, %layer1.2.bn3.beta, %layer1.2.bn3.moving_mean, %layer1.2.bn3.moving_variance training true : (tensor<256x256x28x28xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x28x28xf32>
    %layer1.2.max_pool = nn.max_pool %layer1.1.relu3 window 1 stride 2 padding same : (tensor<256x256x56x56xf32>) -> tensor<256x256x28x28xf32>
    %layer1.2.add = nn.add %layer1.2.bn3, %layer1.2.max_pool : (tensor<256x256x28x28xf32>, tensor<256x256x28x28xf32>) -> tensor<256x256x28x28xf32>
    %layer1.2.relu3 = nn.relu %layer1.2.add : (tensor<256x256x28x28xf32>) -> tensor<256x256x28x28xf32>
    %layer2.0.conv1 = nn.conv2d %layer1.2.relu3, %layer2.0.conv1.weight stride 1 padding same : (tensor<256x256x28x28xf32>, tensor<128x256x1x1xf32>) -> tensor<256x128x28x28xf32>
    %layer2.0.bn1 = nn.batch_norm %layer2.0.conv1, %layer2.0.bn1.gamma, %layer2.0.bn1.beta, %layer2.0.bn1.moving_mean, %layer2.0.bn1.moving_variance training true : (tensor<256x128x28x28xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>) -> tensor<256x128x28x28xf32>
    %layer2.0.relu1 = nn.relu %layer2.0.bn1 : (tensor<256x128x28x28xf32>) -> tensor<256x128x28x28xf32>
    %layer2.0.conv2 = nn.conv2d %layer2.0.relu1, %layer2.0.conv2.weight stride 1 padding same : (tensor<256x128x28x28xf32>, tensor<128x128x3x3xf32>) -> tensor<256x128x28x28xf32>
    %layer2.0.bn2 = nn.batch_norm %layer2.0.conv2, %layer2.0.bn2.gamma, %layer2.0.bn2.beta, %layer2.0.bn2.moving_mean, %layer2.0.bn2.moving_variance training true : (tensor<256x128x28x28xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>) -> tensor<256x128x28x28xf32>
    %layer2.0.relu2 = nn.relu %layer2.0.bn2 : (tensor<256x128x28x28xf32>) -> tensor<256x128x28x28xf32>
    %layer2.0.conv3 = nn.conv2d %layer2.0.relu2, %layer2.0.conv3.weight stride 1 padding same : (tensor<256x128x28x28xf32>, tensor<512x128x1x1xf32>) -> tensor<256x512x28x28xf32>
    %layer2.0.bn3 = nn.batch_norm %layer2.0.conv3, %layer2.0.bn3.gamma, %layer2.0.bn3.beta, %layer2.0.bn3.moving_mean, %layer2.0.bn3.moving_variance training true : (tensor<256x512x28x28xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x28x28xf32>
    %layer2.0.conv_down_sample = nn.conv2d %layer1.2.relu3, %layer2.0.conv_down_sample.weight stride 1 padding same : (tensor<256x256x28x28xf32>, tensor<512x256x1x1xf32>) -> tensor<256x512x28x28xf32>
    %layer2.0.bn_down_sample = nn.batch_norm %layer2.0.conv_down_sample, %layer2.0.bn_down_sample.gamma, %layer2.0.bn_down_sample.beta, %layer2.0.bn_down_sample.moving_mean, %layer2.0.bn_down_sample.moving_variance training true : (tensor<256x512x28x28xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x28x28xf32>
    %layer2.0.add = nn.add %layer2.0.bn3, %layer2.0.bn_down_sample : (tensor<256x512x28x28xf32>, tensor<256x512x28x28xf32>) -> tensor<256x512x28x28xf32>
    %layer2.0.relu3 = nn.relu %layer2.0.add : (tensor<256x512x28x28xf32>) -> tensor<256x512x28x28xf32>
    %layer2.1.conv1 = nn.conv2d %layer2.0.relu3, %layer2.1.conv1.weight stride 1 padding same : (tensor<256x512x28x28xf32>, tensor<128x512x1x1xf32>) -> tensor<256x128x28x28xf32>
    %layer2.1.bn1 = nn.batch_norm %layer2.1.conv1, %layer2.1.bn1.gamma, %layer2.1.bn1.beta, %layer2.1.bn1.moving_mean, %layer2.1.bn1.moving_variance training true : (tensor<256x128x28x28xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>) -> tensor<256x128x28x28xf32>
    %layer2.1.relu1 = nn.relu %layer2.1.bn1 : (tensor<256x128x28x28xf32>) -> tensor<256x128x28x28xf32>
    %layer2.1.conv2 = nn.conv2d %layer2.1.relu1, %layer2.1.conv2.weight stride 1 padding same : (tensor<256x128x28x28xf32>, tensor<128x128x3x3xf32>) -> tensor<256x128x28x28xf32>
    %layer2.1.bn2 = nn.batch_norm %layer2.1.conv2, %layer2.1.bn2.gamma, %layer2.1.bn2.beta, %layer2.1.bn2.moving_mean, %layer2.1.bn2.moving_variance training true : (tensor<256x128x28x28xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>) -> tensor<256x128x28x28xf32>
    %layer2.1.relu2 = nn.relu %layer2.1.bn2 : (tensor<256x128x28x28xf32>) -> tensor<256x128x28x28xf32>
    %layer2.1.conv3 = nn.conv2d %layer2.1.relu2, %layer2.1.conv3.weight stride 1 padding same : (tensor<256x128x28x28xf32>, tensor<512x128x1x1xf32>) -> tensor<256x512x28x28xf32>
    %layer2.1.bn3 = nn.batch_norm %layer2.1.conv3, %layer2.1.bn3.gamma, %layer2.1.bn3.beta, %layer2.1.bn3.moving_mean, %layer2.1.bn3.moving_variance training true : (tensor<256x512x28x28xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x28x28xf32>
    %layer2.1.add = nn.add %layer2.1.bn3, %layer2.0.relu3 : (tensor<256x512x28x28xf32>, tensor<256x512x28x28xf32>) -> tensor<256x512x28x28xf32>
    %layer2.1.relu3 = nn.relu %layer2.1.add : (tensor<256x512x28x28xf32>) -> tensor<256x512x28x28xf32>
    %layer2.2.conv1 = nn.conv2d %layer2.1.relu3, %layer2.2.conv1.weight stride 1 padding same : (tensor<256x512x28x28xf32>, tensor<128x512x1x1xf32>) -> tensor<256x128x28x28xf32>
    %layer2.2.bn1 = nn.batch_norm %layer2.2.conv1, %layer2.2.bn1.gamma, %layer2.2.bn1.beta, %layer2.2.bn1.moving_mean, %layer2.2.bn1.moving_variance training true : (tensor<256x128x28x28xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>) -> tensor<256x128x28x28xf32>
    %layer2.2.relu1 = nn.relu %layer2.2.bn1 : (tensor<256x128x28x28xf32>) -> tensor<256x128x28x28xf32>
    %layer2.2.conv2 = nn.conv2d %layer2.2.relu1, %layer2.2.conv2.weight stride 1 padding same : (tensor<256x128x28x28xf32>, tensor<128x128x3x3xf32>) -> tensor<256x128x28x28xf32>
    %layer2.2.bn2 = nn.batch_norm %layer2.2.conv2, %layer2.2.bn2.gamma, %layer2.2.bn2.beta, %layer2.2.bn2.moving_mean, %layer2.2.bn2.moving_variance training true : (tensor<256x128x28x28xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>) -> tensor<256x128x28x28xf32>
    %layer2.2.relu2 = nn.relu %layer2.2.bn2 : (tensor<256x128x28x28xf32>) -> tensor<256x128x28x28xf32>
    %layer2.2.conv3 = nn.conv2d %layer2.2.relu2, %layer2.2.conv3.weight stride 1 padding same : (tensor<256x128x28x28xf32>, tensor<512x128x1x1xf32>) -> tensor<256x512x28x28xf32>
    %layer2.2.bn3 = nn.batch_norm %layer2.2.conv3, %layer2.2.bn3.gamma, %layer2.2.bn3.beta, %layer2.2.bn3.moving_mean, %layer2.2.bn3.moving_variance training true : (tensor<256x512x28x28xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x28x28xf32>
    %layer2.2.add = nn.add %layer2.2.bn3, %layer2.1.relu3 : (tensor<256x512x28x28xf32>, tensor<256x512x28x28xf32>) -> tensor<256x512x28x28xf32>
    %layer2.2.relu3 = nn.relu %layer2.2.add : (tensor<256x512x28x28xf32>) -> tensor<256x512x28x28xf32>
    %layer2.3.conv1 = nn.conv2d %layer2.2.relu3, %layer2.3.conv1.weight stride 1 padding same : (tensor<256x512x28x28xf32>, tensor<128x512x1x1xf32>) -> tensor<256x128x28x28xf32>
    %layer2.3.bn1 = nn.batch_norm %layer2.3.conv1, %layer2.3.bn1.gamma, %layer2.3.bn1.beta, %layer2.3.bn1.moving_mean, %layer2.3.bn1.moving_variance training true : (tensor<256x128x28x28xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>) -> tensor<256x128x28x28xf32>
    %layer2.3.relu1 = nn.relu %layer2.3.bn1 : (tensor<256x128x28x28xf32>) -> tensor<256x128x28x28xf32>
    %layer2.3.conv2 = nn.conv2d %layer2.3.relu1, %layer2.3.conv2.weight stride 2 padding same : (tensor<256x128x28x28xf32>, tensor<128x128x3x3xf32>) -> tensor<256x128x14x14xf32>
    %layer2.3.bn2 = nn.batch_norm %layer2.3.conv2, %layer2.3.bn2.gamma, %layer2.3.bn2.beta, %layer2.3.bn2.moving_mean, %layer2.3.bn2.moving_variance training true : (tensor<256x128x14x14xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>, tensor<128xf32>) -> tensor<256x128x14x14xf32>
    %layer2.3.relu2 = nn.relu %layer2.3.bn2 : (tensor<256x128x14x14xf32>) -> tensor<256x128x14x14xf32>
    %layer2.3.conv3 = nn.conv2d %layer2.3.relu2, %layer2.3.conv3.weight stride 1 padding same : (tensor<256x128x14x14xf32>, tensor<512x128x1x1xf32>) -> tensor<256x512x14x14xf32>
    %layer2.3.bn3 = nn.batch_norm %layer2.3.conv3, %layer2.3.bn3.gamma, %layer2.3.bn3.beta, %layer2.3.bn3.moving_mean, %layer2.3.bn3.moving_variance training true : (tensor<256x512x14x14xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x14x14xf32>
    %layer2.3.max_pool = nn.max_pool %layer2.2.relu3 window 1 stride 2 padding same : (tensor<256x512x28x28xf32>) -> tensor<256x512x14x14xf32>
    %layer2.3.add = nn.add %layer2.3.bn3, %layer2.3.max_pool : (tensor<256x512x14x14xf32>, tensor<256x512x14x14xf32>) -> tensor<256x512x14x14xf32>
    %layer2.3.relu3 = nn.relu %layer2.3.add : (tensor<256x512x14x14xf32>) -> tensor<256x512x14x14xf32>
    %layer3.0.conv1 = nn.conv2d %layer2.3.relu3, %layer3.0.conv1.weight stride 1 padding same : (tensor<256x512x14x14xf32>, tensor<256x512x1x1xf32>) -> tensor<256x256x14x14xf32>
    %layer3.0.bn1 = nn.batch_norm %layer3.0.conv1, %layer3.0.bn1.gamma, %layer3.0.bn1.beta, %layer3.0.bn1.moving_mean, %layer3.0.bn1.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.0.relu1 = nn.relu %layer3.0.bn1 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.0.conv2 = nn.conv2d %layer3.0.relu1, %layer3.0.conv2.weight stride 1 padding same : (tensor<256x256x14x14xf32>, tensor<256x256x3x3xf32>) -> tensor<256x256x14x14xf32>
    %layer3.0.bn2 = nn.batch_norm %layer3.0.conv2, %layer3.0.bn2.gamma, %layer3.0.bn2.beta, %layer3.0.bn2.moving_mean, %layer3.0.bn2.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.0.relu2 = nn.relu %layer3.0.bn2 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.0.conv3 = nn.conv2d %layer3.0.relu2, %layer3.0.conv3.weight stride 1 padding same : (tensor<256x256x14x14xf32>, tensor<1024x256x1x1xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.0.bn3 = nn.batch_norm %layer3.0.conv3, %layer3.0.bn3.gamma, %layer3.0.bn3.beta, %layer3.0.bn3.moving_mean, %layer3.0.bn3.moving_variance training true : (tensor<256x1024x14x14xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.0.conv_down_sample = nn.conv2d %layer2.3.relu3, %layer3.0.conv_down_sample.weight stride 1 padding same : (tensor<256x512x14x14xf32>, tensor<1024x512x1x1xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.0.bn_down_sample = nn.batch_norm %layer3.0.conv_down_sample, %layer3.0.bn_down_sample.gamma, %layer3.0.bn_down_sample.beta, %layer3.0.bn_down_sample.moving_mean, %layer3.0.bn_down_sample.moving_variance training true : (tensor<256x1024x14x14xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.0.add = nn.add %layer3.0.bn3, %layer3.0.bn_down_sample : (tensor<256x1024x14x14xf32>, tensor<256x1024x14x14xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.0.relu3 = nn.relu %layer3.0.add : (tensor<256x1024x14x14xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.1.conv1 = nn.conv2d %layer3.0.relu3, %layer3.1.conv1.weight stride 1 padding same : (tensor<256x1024x14x14xf32>, tensor<256x1024x1x1xf32>) -> tensor<256x256x14x14xf32>
    %layer3.1.bn1 = nn.batch_norm %layer3.1.conv1, %layer3.1.bn1.gamma, %layer3.1.bn1.beta, %layer3.1.bn1.moving_mean, %layer3.1.bn1.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.1.relu1 = nn.relu %layer3.1.bn1 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.1.conv2 = nn.conv2d %layer3.1.relu1, %layer3.1.conv2.weight stride 1 padding same : (tensor<256x256x14x14xf32>, tensor<256x256x3x3xf32>) -> tensor<256x256x14x14xf32>
    %layer3.1.bn2 = nn.batch_norm %layer3.1.conv2, %layer3.1.bn2.gamma, %layer3.1.bn2.beta, %layer3.1.bn2.moving_mean, %layer3.1.bn2.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.1.relu2 = nn.relu %layer3.1.bn2 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.1.conv3 = nn.conv2d %layer3.1.relu2, %layer3.1.conv3.weight stride 1 padding same : (tensor<256x256x14x14xf32>, tensor<1024x256x1x1xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.1.bn3 = nn.batch_norm %layer3.1.conv3, %layer3.1.bn3.gamma, %layer3.1.bn3.beta, %layer3.1.bn3.moving_mean, %layer3.1.bn3.moving_variance training true : (tensor<256x1024x14x14xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.1.add = nn.add %layer3.1.bn3, %layer3.0.relu3 : (tensor<256x1024x14x14xf32>, tensor<256x1024x14x14xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.1.relu3 = nn.relu %layer3.1.add : (tensor<256x1024x14x14xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.2.conv1 = nn.conv2d %layer3.1.relu3, %layer3.2.conv1.weight stride 1 padding same : (tensor<256x1024x14x14xf32>, tensor<256x1024x1x1xf32>) -> tensor<256x256x14x14xf32>
    %layer3.2.bn1 = nn.batch_norm %layer3.2.conv1, %layer3.2.bn1.gamma, %layer3.2.bn1.beta, %layer3.2.bn1.moving_mean, %layer3.2.bn1.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.2.relu1 = nn.relu %layer3.2.bn1 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.2.conv2 = nn.conv2d %layer3.2.relu1, %layer3.2.conv2.weight stride 1 padding same : (tensor<256x256x14x14xf32>, tensor<256x256x3x3xf32>) -> tensor<256x256x14x14xf32>
    %layer3.2.bn2 = nn.batch_norm %layer3.2.conv2, %layer3.2.bn2.gamma, %layer3.2.bn2.beta, %layer3.2.bn2.moving_mean, %layer3.2.bn2.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.2.relu2 = nn.relu %layer3.2.bn2 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.2.conv3 = nn.conv2d %layer3.2.relu2, %layer3.2.conv3.weight stride 1 padding same : (tensor<256x256x14x14xf32>, tensor<1024x256x1x1xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.2.bn3 = nn.batch_norm %layer3.2.conv3, %layer3.2.bn3.gamma, %layer3.2.bn3.beta, %layer3.2.bn3.moving_mean, %layer3.2.bn3.moving_variance training true : (tensor<256x1024x14x14xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.2.add = nn.add %layer3.2.bn3, %layer3.1.relu3 : (tensor<256x1024x14x14xf32>, tensor<256x1024x14x14xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.2.relu3 = nn.relu %layer3.2.add : (tensor<256x1024x14x14xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.3.conv1 = nn.conv2d %layer3.2.relu3, %layer3.3.conv1.weight stride 1 padding same : (tensor<256x1024x14x14xf32>, tensor<256x1024x1x1xf32>) -> tensor<256x256x14x14xf32>
    %layer3.3.bn1 = nn.batch_norm %layer3.3.conv1, %layer3.3.bn1.gamma, %layer3.3.bn1.beta, %layer3.3.bn1.moving_mean, %layer3.3.bn1.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.3.relu1 = nn.relu %layer3.3.bn1 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.3.conv2 = nn.conv2d %layer3.3.relu1, %layer3.3.conv2.weight stride 1 padding same : (tensor<256x256x14x14xf32>, tensor<256x256x3x3xf32>) -> tensor<256x256x14x14xf32>
    %layer3.3.bn2 = nn.batch_norm %layer3.3.conv2, %layer3.3.bn2.gamma, %layer3.3.bn2.beta, %layer3.3.bn2.moving_mean, %layer3.3.bn2.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.3.relu2 = nn.relu %layer3.3.bn2 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.3.conv3 = nn.conv2d %layer3.3.relu2, %layer3.3.conv3.weight stride 1 padding same : (tensor<256x256x14x14xf32>, tensor<1024x256x1x1xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.3.bn3 = nn.batch_norm %layer3.3.conv3, %layer3.3.bn3.gamma, %layer3.3.bn3.beta, %layer3.3.bn3.moving_mean, %layer3.3.bn3.moving_variance training true : (tensor<256x1024x14x14xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.3.add = nn.add %layer3.3.bn3, %layer3.2.relu3 : (tensor<256x1024x14x14xf32>, tensor<256x1024x14x14xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.3.relu3 = nn.relu %layer3.3.add : (tensor<256x1024x14x14xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.4.conv1 = nn.conv2d %layer3.3.relu3, %layer3.4.conv1.weight stride 1 padding same : (tensor<256x1024x14x14xf32>, tensor<256x1024x1x1xf32>) -> tensor<256x256x14x14xf32>
    %layer3.4.bn1 = nn.batch_norm %layer3.4.conv1, %layer3.4.bn1.gamma, %layer3.4.bn1.beta, %layer3.4.bn1.moving_mean, %layer3.4.bn1.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.4.relu1 = nn.relu %layer3.4.bn1 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.4.conv2 = nn.conv2d %layer3.4.relu1, %layer3.4.conv2.weight stride 1 padding same : (tensor<256x256x14x14xf32>, tensor<256x256x3x3xf32>) -> tensor<256x256x14x14xf32>
    %layer3.4.bn2 = nn.batch_norm %layer3.4.conv2, %layer3.4.bn2.gamma, %layer3.4.bn2.beta, %layer3.4.bn2.moving_mean, %layer3.4.bn2.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.4.relu2 = nn.relu %layer3.4.bn2 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.4.conv3 = nn.conv2d %layer3.4.relu2, %layer3.4.conv3.weight stride 1 padding same : (tensor<256x256x14x14xf32>, tensor<1024x256x1x1xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.4.bn3 = nn.batch_norm %layer3.4.conv3, %layer3.4.bn3.gamma, %layer3.4.bn3.beta, %layer3.4.bn3.moving_mean, %layer3.4.bn3.moving_variance training true : (tensor<256x1024x14x14xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.4.add = nn.add %layer3.4.bn3, %layer3.3.relu3 : (tensor<256x1024x14x14xf32>, tensor<256x1024x14x14xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.4.relu3 = nn.relu %layer3.4.add : (tensor<256x1024x14x14xf32>) -> tensor<256x1024x14x14xf32>
    %layer3.5.conv1 = nn.conv2d %layer3.4.relu3, %layer3.5.conv1.weight stride 1 padding same : (tensor<256x1024x14x14xf32>, tensor<256x1024x1x1xf32>) -> tensor<256x256x14x14xf32>
    %layer3.5.bn1 = nn.batch_norm %layer3.5.conv1, %layer3.5.bn1.gamma, %layer3.5.bn1.beta, %layer3.5.bn1.moving_mean, %layer3.5.bn1.moving_variance training true : (tensor<256x256x14x14xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x14x14xf32>
    %layer3.5.relu1 = nn.relu %layer3.5.bn1 : (tensor<256x256x14x14xf32>) -> tensor<256x256x14x14xf32>
    %layer3.5.conv2 = nn.conv2d %layer3.5.relu1, %layer3.5.conv2.weight stride 2 padding same : (tensor<256x256x14x14xf32>, tensor<256x256x3x3xf32>) -> tensor<256x256x7x7xf32>
    %layer3.5.bn2 = nn.batch_norm %layer3.5.conv2, %layer3.5.bn2.gamma, %layer3.5.bn2.beta, %layer3.5.bn2.moving_mean, %layer3.5.bn2.moving_variance training true : (tensor<256x256x7x7xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>, tensor<256xf32>) -> tensor<256x256x7x7xf32>
    %layer3.5.relu2 = nn.relu %layer3.5.bn2 : (tensor<256x256x7x7xf32>) -> tensor<256x256x7x7xf32>
    %layer3.5.conv3 = nn.conv2d %layer3.5.relu2, %layer3.5.conv3.weight stride 1 padding same : (tensor<256x256x7x7xf32>, tensor<1024x256x1x1xf32>) -> tensor<256x1024x7x7xf32>
    %layer3.5.bn3 = nn.batch_norm %layer3.5.conv3, %layer3.5.bn3.gamma, %layer3.5.bn3.beta, %layer3.5.bn3.moving_mean, %layer3.5.bn3.moving_variance training true : (tensor<256x1024x7x7xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>, tensor<1024xf32>) -> tensor<256x1024x7x7xf32>
    %layer3.5.max_pool = nn.max_pool %layer3.4.relu3 window 1 stride 2 padding same : (tensor<256x1024x14x14xf32>) -> tensor<256x1024x7x7xf32>
    %layer3.5.add = nn.add %layer3.5.bn3, %layer3.5.max_pool : (tensor<256x1024x7x7xf32>, tensor<256x1024x7x7xf32>) -> tensor<256x1024x7x7xf32>
    %layer3.5.relu3 = nn.relu %layer3.5.add : (tensor<256x1024x7x7xf32>) -> tensor<256x1024x7x7xf32>
    %layer4.0.conv1 = nn.conv2d %layer3.5.relu3, %layer4.0.conv1.weight stride 1 padding same : (tensor<256x1024x7x7xf32>, tensor<512x1024x1x1xf32>) -> tensor<256x512x7x7xf32>
    %layer4.0.bn1 = nn.batch_norm %layer4.0.conv1, %layer4.0.bn1.gamma, %layer4.0.bn1.beta, %layer4.0.bn1.moving_mean, %layer4.0.bn1.moving_variance training true : (tensor<256x512x7x7xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x7x7xf32>
    %layer4.0.relu1 = nn.relu %layer4.0.bn1 : (tensor<256x512x7x7xf32>) -> tensor<256x512x7x7xf32>
    %layer4.0.conv2 = nn.conv2d %layer4.0.relu1, %layer4.0.conv2.weight stride 1 padding same : (tensor<256x512x7x7xf32>, tensor<512x512x3x3xf32>) -> tensor<256x512x7x7xf32>
    %layer4.0.bn2 = nn.batch_norm %layer4.0.conv2, %layer4.0.bn2.gamma, %layer4.0.bn2.beta, %layer4.0.bn2.moving_mean, %layer4.0.bn2.moving_variance training true : (tensor<256x512x7x7xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x7x7xf32>
    %layer4.0.relu2 = nn.relu %layer4.0.bn2 : (tensor<256x512x7x7xf32>) -> tensor<256x512x7x7xf32>
    %layer4.0.conv3 = nn.conv2d %layer4.0.relu2, %layer4.0.conv3.weight stride 1 padding same : (tensor<256x512x7x7xf32>, tensor<2048x512x1x1xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.0.bn3 = nn.batch_norm %layer4.0.conv3, %layer4.0.bn3.gamma, %layer4.0.bn3.beta, %layer4.0.bn3.moving_mean, %layer4.0.bn3.moving_variance training true : (tensor<256x2048x7x7xf32>, tensor<2048xf32>, tensor<2048xf32>, tensor<2048xf32>, tensor<2048xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.0.conv_down_sample = nn.conv2d %layer3.5.relu3, %layer4.0.conv_down_sample.weight stride 1 padding same : (tensor<256x1024x7x7xf32>, tensor<2048x1024x1x1xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.0.bn_down_sample = nn.batch_norm %layer4.0.conv_down_sample, %layer4.0.bn_down_sample.gamma, %layer4.0.bn_down_sample.beta, %layer4.0.bn_down_sample.moving_mean, %layer4.0.bn_down_sample.moving_variance training true : (tensor<256x2048x7x7xf32>, tensor<2048xf32>, tensor<2048xf32>, tensor<2048xf32>, tensor<2048xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.0.add = nn.add %layer4.0.bn3, %layer4.0.bn_down_sample : (tensor<256x2048x7x7xf32>, tensor<256x2048x7x7xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.0.relu3 = nn.relu %layer4.0.add : (tensor<256x2048x7x7xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.1.conv1 = nn.conv2d %layer4.0.relu3, %layer4.1.conv1.weight stride 1 padding same : (tensor<256x2048x7x7xf32>, tensor<512x2048x1x1xf32>) -> tensor<256x512x7x7xf32>
    %layer4.1.bn1 = nn.batch_norm %layer4.1.conv1, %layer4.1.bn1.gamma, %layer4.1.bn1.beta, %layer4.1.bn1.moving_mean, %layer4.1.bn1.moving_variance training true : (tensor<256x512x7x7xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x7x7xf32>
    %layer4.1.relu1 = nn.relu %layer4.1.bn1 : (tensor<256x512x7x7xf32>) -> tensor<256x512x7x7xf32>
    %layer4.1.conv2 = nn.conv2d %layer4.1.relu1, %layer4.1.conv2.weight stride 1 padding same : (tensor<256x512x7x7xf32>, tensor<512x512x3x3xf32>) -> tensor<256x512x7x7xf32>
    %layer4.1.bn2 = nn.batch_norm %layer4.1.conv2, %layer4.1.bn2.gamma, %layer4.1.bn2.beta, %layer4.1.bn2.moving_mean, %layer4.1.bn2.moving_variance training true : (tensor<256x512x7x7xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x7x7xf32>
    %layer4.1.relu2 = nn.relu %layer4.1.bn2 : (tensor<256x512x7x7xf32>) -> tensor<256x512x7x7xf32>
    %layer4.1.conv3 = nn.conv2d %layer4.1.relu2, %layer4.1.conv3.weight stride 1 padding same : (tensor<256x512x7x7xf32>, tensor<2048x512x1x1xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.1.bn3 = nn.batch_norm %layer4.1.conv3, %layer4.1.bn3.gamma, %layer4.1.bn3.beta, %layer4.1.bn3.moving_mean, %layer4.1.bn3.moving_variance training true : (tensor<256x2048x7x7xf32>, tensor<2048xf32>, tensor<2048xf32>, tensor<2048xf32>, tensor<2048xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.1.add = nn.add %layer4.1.bn3, %layer4.0.relu3 : (tensor<256x2048x7x7xf32>, tensor<256x2048x7x7xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.1.relu3 = nn.relu %layer4.1.add : (tensor<256x2048x7x7xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.2.conv1 = nn.conv2d %layer4.1.relu3, %layer4.2.conv1.weight stride 1 padding same : (tensor<256x2048x7x7xf32>, tensor<512x2048x1x1xf32>) -> tensor<256x512x7x7xf32>
    %layer4.2.bn1 = nn.batch_norm %layer4.2.conv1, %layer4.2.bn1.gamma, %layer4.2.bn1.beta, %layer4.2.bn1.moving_mean, %layer4.2.bn1.moving_variance training true : (tensor<256x512x7x7xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x7x7xf32>
    %layer4.2.relu1 = nn.relu %layer4.2.bn1 : (tensor<256x512x7x7xf32>) -> tensor<256x512x7x7xf32>
    %layer4.2.conv2 = nn.conv2d %layer4.2.relu1, %layer4.2.conv2.weight stride 1 padding same : (tensor<256x512x7x7xf32>, tensor<512x512x3x3xf32>) -> tensor<256x512x7x7xf32>
    %layer4.2.bn2 = nn.batch_norm %layer4.2.conv2, %layer4.2.bn2.gamma, %layer4.2.bn2.beta, %layer4.2.bn2.moving_mean, %layer4.2.bn2.moving_variance training true : (tensor<256x512x7x7xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<256x512x7x7xf32>
    %layer4.2.relu2 = nn.relu %layer4.2.bn2 : (tensor<256x512x7x7xf32>) -> tensor<256x512x7x7xf32>
    %layer4.2.conv3 = nn.conv2d %layer4.2.relu2, %layer4.2.conv3.weight stride 1 padding same : (tensor<256x512x7x7xf32>, tensor<2048x512x1x1xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.2.bn3 = nn.batch_norm %layer4.2.conv3, %layer4.2.bn3.gamma, %layer4.2.bn3.beta, %layer4.2.bn3.moving_mean, %layer4.2.bn3.moving_variance training true : (tensor<256x2048x7x7xf32>, tensor<2048xf32>, tensor<2048xf32>, tensor<2048xf32>, tensor<2048xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.2.add = nn.add %layer4.2.bn3, %layer4.1.relu3 : (tensor<256x2048x7x7xf32>, tensor<256x2048x7x7xf32>) -> tensor<256x2048x7x7xf32>
    %layer4.2.relu3 = nn.relu %layer4.2.add : (tensor<256x2048x7x7xf32>) -> tensor<256x2048x7x7xf32>
    %mean = nn.reduce_mean %layer4.2.relu3 axes [2, 3] keep_dims true : (tensor<256x2048x7x7xf32>) -> tensor<256x2048x1x1xf32>
    %squeeze = nn.squeeze %mean axes [2, 3] : (tensor<256x2048x1x1xf32>) -> tensor<256x2048xf32>
    %end_point.cast_x = nn.cast %squeeze : (tensor<256x2048xf32>) -> tensor<256x2048xf16>
    %end_point.cast_weight = nn.cast %end_point.weight : (tensor<65536x2048xf32>) -> tensor<65536x2048xf16>
    %end_point.matmul = nn.matmul %end_point.cast_x, %end_point.cast_weight transpose_b true : (tensor<256x2048xf16>, tensor<65536x2048xf16>) -> tensor<256x65536xf16>
    %end_point.cast_bias = nn.cast %end_point.bias : (tensor<65536xf32>) -> tensor<65536xf16>
    %end_point.add = nn.add %end_point.matmul, %end_point.cast_bias : (tensor<256x65536xf16>, tensor<65536xf16>) -> tensor<256x65536xf16>
    %loss.cast = nn.cast %end_point.add : (tensor<256x65536xf16>) -> tensor<256x65536xf32>
    %loss.max = nn.reduce_max %loss.cast axes [0, 1] keep_dims true : (tensor<256x65536xf32>) -> tensor<1x1xf32>
    %loss.sub = nn.sub %loss.cast, %loss.max : (tensor<256x65536xf32>, tensor<1x1xf32>) -> tensor<256x65536xf32>
    %loss.exp = nn.exp %loss.sub : (tensor<256x65536xf32>) -> tensor<256x65536xf32>
    %loss.sum_exp = nn.reduce_sum %loss.exp axes [1] keep_dims true : (tensor<256x65536xf32>) -> tensor<256x1xf32>
    %loss.div = nn.div %loss.exp, %loss.sum_exp : (tensor<256x65536xf32>, tensor<256x1xf32>) -> tensor<256x65536xf32>
    %loss.log = nn.log %loss.div : (tensor<256x65536xf32>) -> tensor<256x65536xf32>
    %0 = nn.constant value 1.0 : () -> tensor<f32>
    %1 = nn.constant value 0.0 : () -> tensor<f32>
    %loss.one_hot = nn.one_hot %label, %0, %1 depth 65536 : (tensor<256xi32>, tensor<f32>, tensor<f32>) -> tensor<256x65536xf32>
    %loss.mul = nn.mul %loss.log, %loss.one_hot : (tensor<256x65536xf32>, tensor<256x65536xf32>) -> tensor<256x65536xf32>
    %loss.sum = nn.reduce_sum %loss.mul axes [1] : (tensor<256x65536xf32>) -> tensor<256xf32>
    %2 = nn.constant value -1.0 : () -> tensor<f32>
    %loss.negate = nn.mul %2, %loss.sum : (tensor<f32>, tensor<256xf32>) -> tensor<256xf32>
    %loss.mean = nn.reduce_mean %loss.negate axes [0] : (tensor<256xf32>) -> tensor<f32>
    func.return %loss.mean : tensor<f32>
  }
}
