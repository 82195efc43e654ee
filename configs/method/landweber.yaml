name: landweber
steps: ${method_default:landweber}  # at most; tuned on validation
# stop at this multiple of the noise, or never at 0; tuned on validation
discrepancy: ${method_default:landweber}
