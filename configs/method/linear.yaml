name: linear
size: ${method_default:linear}
