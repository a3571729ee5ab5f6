def to_preview(disparity, levels):
    image = disparity.detach()[0].float().cpu()
    image /= levels  # <- write
    return image
