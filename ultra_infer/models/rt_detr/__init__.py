"""RT-DETR (Zhao et al., 2023): a ResNet-D, an encoder that mixes its last three maps, and a deformable decoder."""
